"""One validator with the shipped expectations, since making one is slow."""

from functools import cache

from benchfleet.settings import SHIPPED


@cache
def _validator():
    from benchfleet.quality.validator import Validator

    return Validator(SHIPPED / "include")


def validated(*trials):
    _validator().validate(trials)
    return trials[0]


def codes(trial):
    return {finding.code for finding in trial.findings}
