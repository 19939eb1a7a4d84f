"""Faults that would inflate an accuracy."""

import numpy as np
import pytest
from trainer.data.average_precision import BoxAveragePrecision
from trainer.data.metrics import HitRateAtTen

LEFT, RIGHT, CROWD = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 99, 99]


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([[*LEFT, 0.9, 1], [*RIGHT, 0.8, 1]], 1),
        ([[0, 0, 0, 0, 0, 0]], 0),
        ([[*LEFT, 0.9, 2], [*RIGHT, 0.8, 2]], 0),
        ([[*LEFT, 0.9, 1]], 51 / 101),
        ([[*LEFT, 0.9, 1], [*LEFT, 0.85, 1], [*RIGHT, 0.8, 1]], (51 + 50 * 2 / 3) / 101),
        ([[60, 60, 70, 70, 0.99, 1], [*LEFT, 0.9, 1], [*RIGHT, 0.8, 1]], 1),
        ([[0, 0, 10, 7.2, 0.9, 1], [20, 0, 30, 7.2, 0.8, 1]], 0.5),
    ],
    ids=["exact", "nothing", "wrong class", "half", "duplicate", "in a crowd", "loose"],
)
def test_box_average_precision(detections, expected):
    truth = {
        "boxes": [[LEFT, RIGHT, CROWD, [0, 0, 0, 0]]],
        "labels": [[1, 1, 1, 0]],
        "crowds": [[False, False, True, False]],
    }
    metric = BoxAveragePrecision()
    records = metric.judge({name: np.array(value) for name, value in truth.items()}, np.array([detections]))
    assert metric.summarise(records) == {"accuracy": pytest.approx(expected)}


@pytest.mark.parametrize("score", [0.0, np.nan])
def test_a_recommender_without_an_opinion_scores_nothing(score):
    assert HitRateAtTen().judge({}, np.full((1, 100), score)) == [False]


@pytest.mark.heavy
def test_transformer_xl_sees_the_segment_before_but_no_later_word():
    import torch
    from trainer.pytorch.transformer_xl import TransformerXl

    model = TransformerXl(vocabulary=50, width=16, depth=2)

    def features(earlier, words):
        model.eval()
        model.features(torch.tensor([earlier]))
        return model.features(torch.tensor([words]))[0]

    plain = features([1, 2, 3], [4, 5, 6])
    assert torch.allclose(plain[:2], features([1, 2, 3], [4, 5, 9])[:2])
    assert not torch.allclose(plain[0], features([1, 2, 9], [4, 5, 6])[0])


@pytest.mark.heavy
def test_transformer_xl_s_loss_is_the_adaptive_softmax_s():
    import torch
    from trainer.pytorch.transformer_xl import TransformerXl

    model, words = TransformerXl(vocabulary=50, width=16, depth=1), torch.arange(50)[None]
    expected = model.softmax(model.eval().features(words)[0], words[0]).loss
    assert model.eval()({"inputs": words, "labels": words}).item() == pytest.approx(expected.item(), rel=1e-5)


def test_gnmt_ignores_padding():
    import torch
    from trainer.pytorch.gnmt import Gnmt

    model, earlier = Gnmt(vocabulary=20, width=8).eval(), torch.tensor([[2, 7]])
    short, padded = (
        model.decode(earlier, model.encode(torch.tensor([source])), [None] * 4)
        for source in ([5, 6], [5, 6, 0, 0])
    )
    assert torch.allclose(short, padded, atol=1e-6)
