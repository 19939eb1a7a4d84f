"""Mask R-CNN is torchvision's model in PyTorch, and computes the same in Keras."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import trainer

pytestmark = pytest.mark.heavy
# Not square, and large enough that boxes are pooled from all four levels.
OPTIONS = SimpleNamespace(small=True, image_shape=(480, 512, 3), seed=0, backbone_weights=None)
DATA = SimpleNamespace(classes=4)
BOXES = [
    [(10, 5, 500, 470), (300, 40, 340, 90), (20, 200, 170, 330)],
    [(100, 150, 400, 390), (0, 0, 0, 0), (0, 0, 0, 0)],
]
LABELS = [[1, 2, 3], [2, 0, 0]]


def make_batch():
    """Two images of noise. The masks are triangles, so that a flipped or shifted one differs."""
    return {
        "inputs": np.random.default_rng(0).integers(256, size=(2, *OPTIONS.image_shape), dtype=np.uint8),
        "boxes": np.float32(BOXES),
        "labels": np.int64(LABELS),
        "masks": np.uint8([[np.tri(112, k=shift) for shift in (-30, 0, 30)]] * 2),
    }


def make_crowd():
    """Boxes by image, group and box that overlap in long chains, and their scores, of which some are 0."""
    random = np.random.default_rng(0)
    corners = random.uniform(0, [200, 10], (2, 3, 150, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 30, corners.shape)], axis=-1)
    return np.float32(boxes), np.float32((1 - corners[..., 0] / 180).clip(min=0))


@pytest.fixture(scope="module")
def in_pytorch():
    """The small model, and its results. Where it would sample at random, it takes the first candidates."""
    import torch
    from trainer.pytorch.mask_rcnn import MaskRcnn

    torch.manual_seed(0)
    task = MaskRcnn(OPTIONS, DATA)
    # Wider apart than at first, the scores have the same order however they are rounded.
    task.network.rpn.head.cls_logits.weight.data *= 20
    task.network.rpn.head.bbox_pred.weight.data *= 20
    batch = {name: torch.from_numpy(array) for name, array in make_batch().items()}
    with mock.patch.object(torch, "randperm", torch.arange):
        loss = task(batch)
    loss.backward()
    gradient = task.network.backbone.body.conv1.weight.grad.permute(2, 3, 1, 0)
    with torch.no_grad():
        results = {"detections": task.eval().predict(batch), "masks": task.infer(batch)}
    return task, results | {"loss": loss.detach(), "gradient": gradient}


def keras_weights(network):
    """Each layer's weights in Keras's layout, by the kind of layer."""

    def of_kind(kind):
        layers = [layer for layer in network.modules() if type(layer).__name__ == kind]
        return [[value.numpy() for value in layer.state_dict().values() if value.dim()] for layer in layers]

    convolutions, transposed = (
        [[kernel.transpose(2, 3, 1, 0), *bias] for kernel, *bias in of_kind(kind)]
        for kind in ("Conv2d", "ConvTranspose2d")
    )
    # The proposal head's last two convolutions are one dense layer, with five outputs for each anchor.
    proposal_outputs = [
        np.concatenate([logits.reshape(-1, 3, 1), offsets.reshape(-1, 3, 4)], axis=-1)
        .reshape(-1, 15)
        .squeeze()
        for logits, offsets in zip(convolutions.pop(-7), convolutions.pop(-6), strict=True)
    ]
    dense = [[kernel.T, bias] for kernel, bias in of_kind("Linear")]
    by_channel = dense[0][0].reshape(-1, 49, dense[0][1].size)
    dense[0][0] = by_channel.transpose(1, 0, 2).reshape(dense[0][0].shape)
    return {
        "Conv2D": convolutions,
        "EinsumDense": transposed,
        "BatchNormalization": of_kind("BatchNorm2d"),
        "Dense": [proposal_outputs, *dense],
    }


@pytest.fixture(scope="module", params=["jax", pytest.param("tensorflow", marks=pytest.mark.slow)])
def in_keras(request, in_pytorch, tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("keras"), keras_weights(in_pytorch[0].network)
    given = {
        "options": OPTIONS,
        "data": DATA,
        "batch": make_batch(),
        "crowd": make_crowd(),
        "weights": weights,
    }
    (folder / "given").write_bytes(pickle.dumps(given))
    settings = {"KERAS_BACKEND": request.param, "KERAS_HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("mask_rcnn_in_keras.py"), "given", "results.npz"],
        cwd=folder,
        env=os.environ | settings | {"PYTHONPATH": str(Path(trainer.__file__).parents[1])},
        check=True,
    )
    with np.load(folder / "results.npz") as results:
        return dict(results)


def test_keras_finds_the_same_boxes_and_masks(in_pytorch, in_keras):
    assert (in_keras["detections"][..., 5] > 0).all()
    np.testing.assert_allclose(in_keras["detections"], in_pytorch[1]["detections"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(in_keras["masks"], in_pytorch[1]["masks"], atol=1e-3)


def test_keras_has_the_same_loss_and_first_layer_s_gradient(in_pytorch, in_keras):
    gradient = in_pytorch[1]["gradient"].numpy()
    assert in_keras["loss"] == pytest.approx(in_pytorch[1]["loss"].item(), rel=1e-4)
    assert np.linalg.norm(in_keras["gradient"] - gradient) < 0.01 * np.linalg.norm(gradient)


def test_suppression_keeps_what_the_greedy_loop_keeps(in_keras):
    import torch
    from torchvision.ops import batched_nms

    groups = torch.arange(1, 4).repeat_interleave(150)
    for rows, boxes, scores in zip(in_keras["suppressed"], *map(torch.from_numpy, make_crowd()), strict=True):
        kept = batched_nms(boxes.flatten(0, 1), scores.flatten(), groups, 0.5)
        expected = torch.column_stack([boxes.flatten(0, 1), scores.flatten(), groups])[kept]
        expected = expected[expected[:, 4] > 0]
        assert 30 < len(expected) < 150
        np.testing.assert_array_equal(rows[: len(expected)], expected)
        assert not rows[len(expected) :].any()


@pytest.mark.parametrize(("count", "rounds"), [(1, 1), (5, 2), (450, 1)])
def test_pytorch_suppresses_among_the_best_boxes_with_the_result_of_all(count, rounds):
    import torch
    from torchvision.ops import batched_nms
    from trainer.pytorch import mask_rcnn

    boxes, scores = (torch.from_numpy(part[0]).transpose(0, 1) for part in make_crowd())
    # The best boxes are all of one class, and so wide that few of them are left.
    boxes[..., 2] += 1000
    scores[:, 0] *= 100
    rows = torch.column_stack([boxes.flatten(0, 1), scores.flatten(), torch.arange(1, 4).repeat(150)])
    rows = rows[rows[:, 4] > 0]
    with mock.patch.object(mask_rcnn, "batched_nms", wraps=batched_nms) as suppress:
        found = mask_rcnn.best_detections(boxes, scores, count)
    np.testing.assert_array_equal(found, rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.5)[:count]])
    compared = [len(call.args[0]) for call in suppress.call_args_list]
    assert compared == [min(10 * count * 4**n, len(rows)) for n in range(rounds)]


def test_spare_boxes_leave_torchvision_s_loss_as_it_is(in_pytorch):
    import copy

    import torch
    from torch.nn.functional import interpolate

    objects = []
    for boxes, labels, crops in zip(BOXES, LABELS, torch.from_numpy(make_batch()["masks"]), strict=True):
        count = np.count_nonzero(labels)
        masks = torch.zeros(count, *OPTIONS.image_shape[:2])
        for mask, crop, (left, top, right, bottom) in zip(masks, crops, boxes, strict=False):
            mask[top:bottom, left:right] = interpolate(crop[None, None].float(), (bottom - top, right - left))
        objects.append(
            {
                "boxes": torch.tensor(boxes[:count]).float(),
                "labels": torch.tensor(labels[:count]),
                "masks": masks,
            }
        )
    images = torch.from_numpy(make_batch()["inputs"]).permute(0, 3, 1, 2) / 255
    with mock.patch.object(torch, "randperm", torch.arange), torch.no_grad():
        losses = copy.deepcopy(in_pytorch[0].network).train()(list(images), objects)
    # The cropped masks have coarser edges.
    assert in_pytorch[1]["loss"].item() == pytest.approx(sum(losses.values()).item(), rel=0.005)


def test_the_full_size_is_torchvision_s():
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn
    from trainer.mask_rcnn_sizes import FULL
    from trainer.pytorch.mask_rcnn import build_network

    def describe(network):
        proposals, heads = network.rpn, network.roi_heads
        samples = [part.fg_bg_sampler.batch_size_per_image for part in (proposals, heads)]
        counts = proposals._pre_nms_top_n, proposals._post_nms_top_n, samples, heads.detections_per_img
        return str(network.backbone), str(proposals), str(heads), counts

    with torch.device("meta"):
        theirs = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=81)
        assert describe(build_network(OPTIONS, FULL, 81)) == describe(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pytorch", "jax", "tensorflow"])
def test_it_learns_to_find_held_out_objects(script, framework):
    run = script(framework, "maskrcnn --small --warmup-steps 0 --optimizer adam --steps 60 --eval-steps 1,60")
    before, after = run.values("accuracy")
    assert before < 0.1 < 0.3 < after
