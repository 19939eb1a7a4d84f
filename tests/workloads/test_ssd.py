"""MLPerf's SSD: its boxes, its data, its schedule, and that it learns."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from trainer import flags
from trainer.data.coco import Scene, SceneObject
from trainer.data.detection import Scenes
from trainer.data.ssd import DefaultBoxes, SsdAveragePrecision
from trainer.presets import SSD300
from trainer.schedule import Schedule

from benchfleet.suite.placeholders import fill_command
from tests.studies.studies import cases

LEARNS = (
    "ssd300-resnet34 --small --data generated --warmup-steps 0 --learning-rate 4e-3 --lr-warmup-steps 20 "
    "--steps 100 --lr-decay-steps 80 --eval-steps 1,100"
)
# The study's schedule counts all of COCO's training images. The built-in job trains on those with objects.
COCO_IMAGES, COCO_IMAGES_WITH_OBJECTS = 118_287, 117_266


@pytest.fixture(scope="module")
def default_boxes():
    return DefaultBoxes(SSD300, 300)


def test_the_default_boxes_are_mlperf_s(default_boxes):
    assert len(default_boxes.corners) == 8732
    assert default_boxes.corners[0].tolist() == [4 - 10.5, 4 - 10.5, 4 + 10.5, 4 + 10.5]
    # The last is 261 / √2 wide, and its height of 261 × √2 is cut to the image's.
    assert default_boxes.corners[-1].tolist() == pytest.approx([57.72, 0, 242.28, 300], abs=0.01)


def test_a_network_that_gives_its_targets_finds_each_object_once(default_boxes):
    # Two of one class, another class in the same place as one of them, and one smaller than any default box.
    boxes = np.array([[10, 20, 110, 90], [150, 100, 290, 280], [160, 150, 290, 290], [200, 10, 204, 16]], "f")
    labels = np.array([1, 1, 2, 3])
    targets, offsets = default_boxes.encode(boxes, labels)
    assert 20 < np.count_nonzero(targets) < 100
    found = SsdAveragePrecision(default_boxes).detections(np.hstack([offsets, np.eye(4)[targets]]))
    expected = np.column_stack([boxes, np.ones(4), labels])
    assert found[found[:, 0].argsort()] == pytest.approx(expected, abs=1e-3)


def test_suppression_keeps_what_torchvision_s_does(default_boxes):
    import torch
    from torchvision.ops import batched_nms

    random = np.random.default_rng(0)
    outputs, indices = np.zeros((8732, 7), "f"), np.arange(8732 - 190, 8732)
    outputs[indices, :4] = random.normal(size=(190, 4))
    outputs[indices, 5:] = random.uniform(0.06, 1, (190, 2))
    boxes, scores = default_boxes.decode(indices, outputs[indices, :4]), outputs[indices, 5:].ravel()
    kept = batched_nms(*map(torch.tensor, (boxes.repeat(2, axis=0), scores, [1, 2] * 190)), 0.5)
    assert 10 < len(kept) < 200
    assert SsdAveragePrecision(default_boxes).detections(outputs)[:, 4].tolist() == scores[kept].tolist()


def test_boxes_follow_a_random_crop(tmp_path):
    picture = Image.new("RGB", (400, 200))
    ImageDraw.Draw(picture).rectangle((80, 60, 239, 159), "white")
    picture.save(tmp_path / "scene.png")
    scene = Scene(str(tmp_path / "scene.png"), [SceneObject(1, (0.2, 0.3, 0.6, 0.8), [])])
    batch = Scenes([scene] * 30, (100, 100, 3), crops=True).batch(np.arange(30), 0)
    assert len(np.unique(batch["boxes"], axis=0)) > 15
    for image, [box] in zip(batch["inputs"], batch["boxes"], strict=True):
        rows, columns = np.nonzero(image[..., 0] > 127)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(box, abs=1.5)


def test_the_generated_set_is_the_same_for_every_seed_and_holds_out_other_scenes(load_data):
    given = "ssd300 --small --data generated --data-fraction 0.25 --seed"
    first, second = (load_data(given, seed) for seed in (1, 2))
    train, again = (data.train.batch(np.arange(240), 0) for data in (first, second))
    assert all(np.array_equal(train[name], again[name]) for name in train)
    held_out = first.held_out.batch(np.arange(32), 0)
    assert not set(map(bytes, train["boxes"])) & set(map(bytes, held_out["boxes"]))
    assert set(held_out["labels"].ravel()) == {0, 1, 2, 3}


@pytest.mark.parametrize("setup", ["32x1", "128x1", "64x8", "128x8"])
def test_the_suite_has_the_study_s_optimiser_and_schedule(setup, tmp_path):
    [case] = cases("mlperf-ssd", setups=setup, data=str(tmp_path))
    values = case.preview_values | {"trial_dir": tmp_path, "repetition": 1}
    options = flags.parse(fill_command(case.job.command, values)[2:])
    assert (options.ssd, options.optimizer, options.weight_decay) == (SSD300, "momentum", 5e-4)
    schedule, batch_size = Schedule(options, COCO_IMAGES_WITH_OBJECTS), options.global_batch_size
    warm, first, second = (images // batch_size for images in (5 * COCO_IMAGES, 160_000 * 32, 200_000 * 32))
    shares = {1: 1 / warm, warm: 1, first: 1, first + 1: 0.1, second: 0.1, second + 1: 0.01}
    rates = {step: schedule.learning_rate(step) / (1e-3 * batch_size / 32) for step in shares}
    assert rates == pytest.approx(shares)
    assert schedule.evaluations == {*options.eval_steps, schedule.total_steps}


def test_the_generated_set_has_its_own_job_and_target():
    [case] = cases("mlperf-ssd", data="generated")
    assert (case.job.name, case.settings.target_accuracy) == ("generated-no-mlperf-result", 0.5)


@pytest.mark.parametrize("size", ["full", "small"])
def test_the_suite_s_cases_name_their_backbone_so_that_vgg_s_histories_end(size):
    assert [case.parameters["backbone"] for case in cases("mlperf-ssd", size=size)] == ["resnet34"]


def test_the_full_network_gives_one_row_for_each_default_box(load_data):
    import torch
    from trainer.pytorch.models import build_task

    options = flags.parse(["--framework=pytorch", "--model=ssd300-resnet34"])
    with torch.device("meta"):
        task = build_task(options, load_data("ssd300-resnet34"))
        assert task.predict({"inputs": torch.zeros(2, 300, 300, 3)}).shape == (2, 8732, 4 + 81)
    # As counted in MLPerf's reference, of November 2018.
    assert sum(weight.numel() for weight in task.parameters()) == 19_972_534


def test_the_loss_counts_each_match_and_the_three_worst_background_boxes(load_data):
    import torch
    from trainer.pytorch.models import build_task

    options = flags.parse(["--framework=pytorch", "--model=ssd300-resnet34", "--small"])
    task = build_task(options, load_data("ssd300-resnet34 --small"))
    background = torch.tensor([[0.1, 0.9, 0.5, 0.25, 0.8, 0.4]])
    task._offsets_and_logits = lambda _: (
        torch.zeros(1, 6, 4),
        torch.dstack([background, 1 - background]).log(),
    )
    loss = task({"labels": torch.tensor([[1, 0, 0, 0, 0, 0]]), "offsets": torch.full((1, 6, 4), 3.0)})
    assert loss.item() == pytest.approx(4 * 2.5 - np.log(0.9 * 0.25 * 0.4 * 0.5))


def test_it_finds_held_out_shapes_in_pytorch(pytorch):
    before, after = pytorch(LEARNS).values("accuracy")
    assert before < 0.1 and after > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_it_finds_held_out_shapes_in_keras(script, framework):
    before, after = script(framework, LEARNS).values("accuracy")
    assert before < 0.1 and after > 0.4
