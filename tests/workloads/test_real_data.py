"""Each family's files, from disk to a held-out accuracy."""

import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def image_folder(tmp_path):
    random = np.random.default_rng(0)
    for name, brightness in {"dark": 0, "light": 150}.items():
        (tmp_path / name).mkdir()
        for number in range(20):
            noise = random.integers(100, size=(30 + number, 40, 3), dtype=np.uint8)
            Image.fromarray(noise + brightness).save(tmp_path / name / f"{number}.JPEG")
    return tmp_path


@pytest.fixture
def coco(tmp_path):
    """A white rectangle on each image's left half, and a crowd."""
    (tmp_path / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        (tmp_path / split).mkdir()
        picture = Image.new("RGB", (128, 32))
        picture.paste("white", (16, 8, 64, 24))
        picture.save(tmp_path / split / "scene.png")
        outline = [[16, 8, 64, 8, 64, 24, 16, 24]]
        rectangle = {"category_id": 90, "bbox": [16, 8, 48, 16], "segmentation": outline, "iscrowd": 0}
        crowd = {"category_id": 7, "bbox": [100, 0, 9, 9], "segmentation": {"counts": []}, "iscrowd": 1}
        content = {
            "categories": [{"id": 7}, {"id": 90}],
            "images": [{"id": n, "file_name": "scene.png", "width": 128, "height": 32} for n in range(9)],
            "annotations": [item | {"image_id": n} for n in range(8) for item in (rectangle, crowd)],
        }
        (tmp_path / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return tmp_path


def test_image_folders_are_learned_through_worker_processes(pytorch, image_folder):
    run = pytorch("lenet --batch-size 8 --steps 20 --workers 2 --distortions --data", image_folder)
    assert run.values("accuracy") == [1.0]


def test_distortions_change_only_training_images(load_data, image_folder):
    plain, distorted = (load_data(f"lenet {flag} --data", image_folder) for flag in ("", "--distortions"))
    first = np.arange(4)
    assert np.array_equal(
        plain.held_out.batch(first, 1)["inputs"], distorted.held_out.batch(first, 2)["inputs"]
    )
    assert not np.array_equal(*(distorted.train.batch(first, seed)["inputs"] for seed in (1, 2)))


def test_a_fraction_keeps_that_share(load_data, image_folder):
    data = load_data("lenet --data-fraction 0.5 --data", image_folder)
    assert (len(data.train), len(data.held_out)) == (16, 4)


def test_a_broken_image_is_named(pytorch, image_folder):
    (image_folder / "dark" / "3.JPEG").write_text("not an image")
    run = pytorch("lenet --batch-size 8 --workers 1 --data", image_folder)
    assert run.code == 2
    assert "dark/3.JPEG" in run.errors


def test_coco_boxes_and_masks_follow_the_resized_and_flipped_image(load_data, coco):
    data = load_data("maskrcnn --small --distortions --data", coco)
    assert (len(data.train), len(data.held_out), data.classes) == (8, 9, 3)
    batch = data.train.batch(np.arange(8), 0)
    boxes = batch["boxes"][:, 0].astype(int)
    assert set(map(tuple, boxes.tolist())) == {(8, 16, 32, 48), (32, 16, 56, 48)}
    for image, box in zip(batch["inputs"], boxes, strict=True):
        assert image[box[1] + 2 : box[3] - 2, box[0] + 2 : box[2] - 2].min() > 100
    assert batch["masks"].all()  # a rectangle fills its box


@pytest.mark.parametrize(
    "model", ["ssd300", "ssd300-resnet34", pytest.param("maskrcnn", marks=pytest.mark.slow)]
)
def test_coco_trains_and_evaluates(pytorch, coco, model):
    run = pytorch(f"{model} --small --batch-size 2 --epochs 3 --eval-epochs 3 --workers 1 --data", coco)
    assert run.epoch_losses[-1] < run.epoch_losses[0]
    assert len(run.values("accuracy")) == 1


@pytest.fixture
def ratings(tmp_path):
    """Ten tastes. Saved by a spreadsheet, latest first."""
    random = np.random.default_rng(0)
    rows = [
        f"u{user};{item * 10 + user % 10};5;{100 - age}"
        for user in range(100)
        for age, item in enumerate(random.permutation(15)[:10])
    ]
    (tmp_path / "ratings.csv").write_text(
        "\ufeffuserId;movieId;rating;timestamp\r\n" + "\r\n".join(rows) + "\r\n\r\n"
    )
    return tmp_path


def test_ratings_hold_out_the_latest_among_items_never_chosen(load_data, ratings):
    data = load_data("ncf --data", ratings)
    everything = data.train.batch(np.arange(len(data.train)), 0)
    chosen = {tuple(pair) for pair in everything["inputs"][everything["labels"] == 1].tolist()}
    candidates = data.held_out.batch(np.arange(100), 0)["inputs"]
    assert len(chosen) == 900
    assert candidates[0, 0].tolist() == [0, 0]  # the file's first row
    assert not chosen & {tuple(pair) for pair in candidates.reshape(-1, 2).tolist()}


def test_ratings_are_learned(pytorch, ratings):
    before, after = pytorch("ncf --batch-size 128 --steps 200 --eval-steps 1,200 --data", ratings).values(
        "accuracy"
    )
    assert before < 0.3 < 0.7 < after


def test_labelled_texts_are_learned(pytorch, tmp_path):
    rows = [f'{n},{n % 2},"Film {n}, {("awful", "great")[n % 2]}!"' for n in range(200)]
    (tmp_path / "tweets.csv").write_text("ItemID,Sentiment,SentimentText\n" + "\n".join(rows))
    assert pytorch("lstm --small --epochs 4 --data", tmp_path / "tweets.csv").values("accuracy")[-1] > 0.9


def test_translation_counts_words_but_not_padding(pytorch, tmp_path):
    # Every pair has five words and an end mark, however they are divided.
    (tmp_path / "pairs.tsv").write_text("one\teins a b c\none two three\tdrei d\n" * 20)
    run = pytorch("gnmt --small --learning-rate 0.02 --steps 40 --data", tmp_path / "pairs.tsv")
    assert sum(run.values("samples")) == 40 * 8 * 6
    assert run.values("throughput_unit") == ["tokens/s"]
    assert run.values("accuracy") == [1.0]


def test_every_batch_of_sentences_has_the_shape_of_the_longest(load_data, tmp_path):
    (tmp_path / "pairs.tsv").write_text("one\teins a b c\none two three\tdrei d\n" * 20)
    train = load_data("gnmt --data", tmp_path / "pairs.tsv").train
    batches = [train.batch(np.array([index]), 0) for index in range(len(train))]
    assert {(batch["inputs"].shape, batch["labels"].shape) for batch in batches} == {((1, 3), (1, 5))}


def test_running_text_is_learned(pytorch, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 100)
    run = pytorch("transformer-xl --small --learning-rate 0.01 --steps 30 --data", tmp_path / "text.txt")
    assert run.values("accuracy")[-1] > 0.9
