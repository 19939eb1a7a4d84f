"""What `ab` and `bisect` print and how they exit, with the list in place of Airflow."""

import json
import re

import pytest
from typer.testing import CliRunner

from benchfleet.cli import running
from benchfleet.cli.main import app
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.outcome import Answer
from tests.campaign.experiments.lab import CRASH, FULL_DISK


@pytest.fixture
def benchfleet(lab, repository, monkeypatch):
    def through_the_list(settings, path, campaign, config):
        answer = Answer.model_validate_json(lab.run(config).model_dump_json())
        return running.RunResult(True, lab.campaign, answer, None if answer.is_success else answer.summary)

    def invoke(*arguments):
        done = CliRunner().invoke(app, arguments)
        assert done.exception is None or isinstance(done.exception, BenchfleetError), done.exception
        return 2 if isinstance(done.exception, BadInput) else done.exit_code, done.stdout, str(done.exception)

    monkeypatch.setenv("BENCHFLEET_HOME", str(lab.settings.home))
    monkeypatch.setenv("BENCHFLEET_INCLUDE", str(lab.settings.include))
    monkeypatch.setattr(running, "through_airflow", through_the_list)
    resources = {"code": {"repository": str(repository.folder), "revision": "{rev}"}}
    lab.write(variables={"rev": "main"}, resources=resources, jobs=[{"name": "j", "command": ["{code}/run"]}])
    commits = [repository.commit(subject) for subject in ("Fast", "As fast", "Slow", "Broken")]
    columns = dict(zip(commits, [{}, {}, {"duration_s": 110}, CRASH], strict=True))
    lab.job = lambda trial: columns[lab.commit_of(trial)]
    invoke.commits = commits
    return invoke


@pytest.mark.parametrize(
    ("other", "more", "code", "outcome"),
    [
        (1, [], 0, "no clear difference"),
        (2, [], 1, "worse"),
        (3, [], 1, "worse"),
        (2, ["--fail-above-pct", "10", "--max-trials", "12"], 1, "not enough data"),
    ],
)
def test_ab_exits_0_only_when_it_passes(benchfleet, other, more, code, outcome):
    vary = f"rev={benchfleet.commits[0]},{benchfleet.commits[other]}"
    exit_code, printed, _ = benchfleet("ab", "nightly", "--vary", vary, "--format", "json", *more)
    assert (exit_code, [row["outcome"] for row in json.loads(printed)]) == (code, [outcome])


def test_a_terminal_shows_the_few_cells_that_answer(benchfleet):
    vary = f"rev={benchfleet.commits[0]},{benchfleet.commits[2]}"
    printed = benchfleet("ab", "nightly", "--vary", vary)[1]
    header, *_, row = (" ".join(line.split()) for line in printed.splitlines())
    assert header == "metric baseline mean unit change bounds, 95% each pairs learning outcome"
    assert re.fullmatch(r"duration_s \S+ 1[01]\S+ s \+(9|10)\.\d% \S+ to \S+ \d+ unjudged worse", row)
    assert max(map(len, printed.splitlines())) <= 100
    printed = benchfleet("bisect", "nightly", "--resource", "code", "--good", "main~3", "--bad", "main~1")[1]
    assert re.fullmatch(rf"{benchfleet.commits[2][:12]} +9\d\.\d% +\d+", printed.splitlines()[2])


def test_a_failing_ab_still_prints_its_comment(benchfleet):
    code, printed, _ = benchfleet(
        "ab", "nightly", "--vary", f"rev={benchfleet.commits[0]},main", "--format", "markdown"
    )
    assert code == 1 and printed.startswith("### benchfleet: Failed: it crashes")


@pytest.mark.parametrize(
    ("of_baseline", "advice"),
    [({}, "To run more trials"), (FULL_DISK, "To go on"), (CRASH, None)],
)
def test_it_advises_only_what_can_help(benchfleet, lab, of_baseline, advice):
    lab.job = lambda trial: {"duration_s": 102} if trial.side.name == "main" else of_baseline
    error = benchfleet("ab", "nightly", "--vary", f"rev={benchfleet.commits[0]},main", "--max-trials", "12")[
        2
    ]
    assert re.findall(r"^(To .*?): benchfleet ab nightly --resume", error, re.M) == [advice] * bool(advice)


def test_bisect_prints_values_in_place_of_commits(benchfleet):
    vary = f"rev={','.join(benchfleet.commits[:3])}"
    code, printed, _ = benchfleet("bisect", "nightly", "--vary", vary, "--format", "csv")
    header, first, *_ = printed.splitlines()
    assert (code, header, first.split(",")[0]) == (0, "value,probability,trials", benchfleet.commits[2])


def test_bisect_prints_the_likeliest_commit_first(benchfleet):
    ends = ["--resource", "code", "--good", "main~3", "--format", "csv", "--bad"]
    code, printed, _ = benchfleet("bisect", "nightly", *ends, "main~1")
    header, first, *_ = printed.splitlines()
    assert (code, header, first.split(",")[0]) == (0, "commit,probability,trials", benchfleet.commits[2])
    assert benchfleet("bisect", "nightly", *ends, "main~2")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ab nightly", "either --vary"),
        ("ab nightly --resume earlier --fail-above-pct 9", "keeps the experiment's fail_above_pct"),
        ("ab nightly --vary rev=main,mian", "has no 'mian'"),
        ("ab nightly --vary rev=0123abcd,main", "has no '0123abcd'"),
        (f"ab nightly --vary rev=main,{'1' * 40}", "has no '1111"),
        ("bisect nightly", "not a change's id"),
        ("bisect 0123456789ab", "no change has the id"),
        ("bisect nightly --good main", "together"),
        ("bisect nightly --resource code --good nowhere --bad main", "no 'nowhere'"),
    ],
)
def test_bad_input_exits_2_with_nothing_run(benchfleet, lab, arguments, message):
    code, _, error = benchfleet(*arguments.split())
    assert (code, lab.added) == (2, []) and message in error
