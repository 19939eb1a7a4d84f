"""A job whose loss ends as NaN or infinite is rejected, however its log shows that."""

import pytest

from benchfleet.suite.job import ParserChoice
from benchfleet.trial.parsers.registry import make_parser
from tests.quality.verdicts import codes, validated
from tests.trial.replay import replay

BAR = "Epoch 0: 100%|##########| 50/50 [00:05<00:00, 10.00it/s, v_num=0, train_loss={}]"
TRAINER = "{{'loss': {}, 'grad_norm': {}, 'learning_rate': 1e-05, 'epoch': 1.0}}"
DIGITS = {"name": "regex", "pattern": r"^step \d+ loss (?P<loss>[0-9.]+)"}


def judged(lines, choice, **fill):
    parser = make_parser(ParserChoice(**choice))
    return validated(replay(lines=list(enumerate(lines, 1)), parser=parser, **fill))


@pytest.mark.parametrize(
    ("choice", "lines"),
    [
        ({}, ['{"loss": 2}', '{"loss": NaN}']),
        ({}, ['{"loss": "-inf"}']),
        pytest.param({}, ['[rank1]: {"loss": NaN}', '[rank0]: {"loss": 2}'], id="on one rank"),
        pytest.param(DIGITS, ["step 1 loss 2.5", "step 2 loss nan"], id="a pattern of digits"),
        (DIGITS, ["[rank0]: step 1 loss 2.5", "[rank0]: step 2 loss Inf"]),
        pytest.param({"name": "lightning"}, [BAR.format("2.500"), BAR.format("nan.0")], id="padded"),
        pytest.param({"name": "huggingface"}, [TRAINER.format(0.0, "nan")], id="filtered"),
    ],
)
def test_a_last_loss_that_is_not_finite_rejects_the_trial(choice, lines):
    trial = judged(lines, choice)
    assert (trial.status, trial.loss, trial.verdict) == ("succeeded", None, "rejected")
    assert "loss_diverged" in codes(trial)


@pytest.mark.parametrize(
    ("choice", "lines"),
    [
        ({}, ['{"loss": 3}', '{"loss": Infinity}', '{"loss": 2.5}']),
        ({}, ['[rank1]: {"loss": NaN}', '[rank0]: {"loss": 2}', '[rank1]: {"loss": 2.5}']),
        (DIGITS, ["step 1 loss nan", "step 2 loss 2.5 grad_norm inf"]),
        ({"name": "huggingface"}, [TRAINER.format(2.5, "inf")]),
    ],
)
def test_an_overflow_that_passes_is_no_divergence(choice, lines):
    trial = judged(lines, choice)
    assert (trial.loss, trial.verdict) == (2.5, "trusted")


def test_a_job_that_may_diverge_is_only_remarked_on(machine):
    trial = machine.measure("say loss=NaN", may_diverge=True)
    assert [(finding.code, finding.verdict) for finding in trial.findings] == [("loss_diverged", "trusted")]
