import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchfleet.errors import BadInput
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.suite.job import Job
from benchfleet.suite.suite import Suite
from tests.suite.planning import NOW, commands, plan

SECRET = "hunter2hunter2"


def order(campaign, host="local", *span):
    return [(trial.id, trial.case.id, trial.repetition) for trial in campaign.trials(host, *span)]


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 2**31 - 1), st.integers(0, 23))
def test_each_round_has_every_case_once_and_can_be_entered_anywhere(count, repetitions, seed, start):
    campaign = plan({"matrix": {"n": list(range(count))}}, repetitions=repetitions, seed=seed)
    trials, ids = order(campaign), sorted(case.id for case in campaign.cases)
    assert len({trial_id for trial_id, _, _ in trials}) == count * repetitions
    for number in range(repetitions):
        round_ = trials[number * count : (number + 1) * count]
        assert sorted(trial[1:] for trial in round_) == [(case_id, number + 1) for case_id in ids]
    assert order(campaign, "local", start) == trials[start:]


def test_the_recorded_seed_repeats_the_order_and_no_case_is_favoured():
    def cases(**fields):
        campaign = plan({"matrix": {"n": [1, 2, 3]}}, repetitions=300, **fields)
        return campaign.seed, [trial.case.id for trial in campaign.trials("local")]

    seed, tonight = cases()
    assert cases(key="tomorrow")[1] != tonight
    assert cases(key="tomorrow", seed=5, request={"seed": seed}) == (seed, tonight)
    assert all(75 < firsts < 125 for firsts in Counter(tonight[::3]).values())


def test_hosts_are_chosen_by_name_or_label_and_each_once():
    fleet = {"b": Host(labels=["h100"]), "a": Host(labels=["h100", "eu"]), "c": Host()}
    assert list(plan(fleet=fleet, hosts=["h100", "eu", "local"]).hosts) == ["a", "b", "local"]
    assert list(plan(fleet=fleet, hosts=["h100"], request={"hosts": ["c"]}).hosts) == ["c"]
    assert plan().hosts["local"].allow == []
    assert [Fleet(hosts=fleet).queue(name) for name in ("local", "a")] == [None, "benchfleet.a"]


@pytest.mark.parametrize(
    ("now", "until"),
    [
        ("03-01T20:59", None),
        ("03-01T21:00", "03-02T05:00"),
        ("03-02T04:59", "03-02T05:00"),
        ("03-02T05:00", None),
        ("03-29T22:00", "03-30T04:00"),  # Summer time starts that night.
    ],
)
def test_a_hosts_hours_cross_midnight_in_its_own_zone(now, until):
    now, until = (text and datetime.fromisoformat(f"2025-{text}Z") for text in (now, until))
    host = Host(hours={"start": "22:00", "end": "6:00", "timezone": "Europe/Paris"})
    assert host.hours.open_until(now) == until
    assert (plan(fleet={"local": host}).why_closed("local", now) is None) == (until is not None)


def test_a_campaign_ends_at_the_earlier_of_its_limits():
    assert plan(stop_at="06:00", time_budget_s=86400).deadline == datetime(2025, 3, 2, 6, tzinfo=UTC)
    campaign = plan(stop_at="06:00", time_budget_s=60)
    assert campaign.why_closed("local", NOW) is None
    assert "time ran out" in campaign.why_closed("local", NOW + timedelta(seconds=60))
    assert "new fan" in plan(fleet={"local": Host(drained="new fan")}).why_closed("local", NOW)


def test_the_stored_form_has_no_env_values_and_the_same_cases():
    job = {"env": {"HF_TOKEN": SECRET, "ANY": f"https://me:{SECRET}@hub/{{code}}/{{threads}}"}}
    campaign = plan(job, variables={"threads": 4}, resources={"code": {"repository": "r"}})
    stored = campaign.without_env_values()
    assert SECRET not in stored.model_dump_json()
    assert (stored.cases[0].id, stored.cases[0].resources) == (campaign.cases[0].id, ["code"])
    assert stored.without_env_values().env_digests == stored.env_digests


@pytest.mark.parametrize("job", [{}, {"derived": {"key": "{given}"}}])
def test_a_secret_cant_come_from_a_variable(job):
    with pytest.raises(BadInput, match="set it on the worker"):
        plan(job | {"env": {"API_KEY": "{key}" if job else "{given}"}}, variables={"given": ""})


def test_a_login_is_not_stored_from_a_form_or_a_hand_written_dag():
    url = f"https://me:{SECRET}@git/a"
    with pytest.raises(BadInput, match=r"^source: the login"):
        plan(given={"source": url}, variables={"source": ""})
    with pytest.raises(BadInput, match="credential helper"):
        plan(resources={"code": {"repository": url}}).without_env_values()


def every_kind_of_field():
    search = {"largest_that_fits": {"max": 64, "arguments": ["--short"]}}
    job = {
        "name": "all",
        "command": ["run", "{z}", "{flags}", "{text}", "{ratio}", "{one}", "{batch_size}"],
        **{"model": "m{z}", "framework": "f", "mode": "train", "precision": "fp16", "wrapper": "none"},
        **{"batch_size": "{batch_size}", "global_batch_size": 64, "target_accuracy": "{ratio}"},
        "may_diverge": True,
        "matrix": {"z": [1, 1.5, "2.10", True], "long_name": "{sizes}"},
        **{"exclude": [{"z": [True], "long_name": 1}], "only": {"text": "007"}, "variables": {"text": "007"}},
        "derived": {
            "one": 1.0,
            "flags": {"by": "one", "values": {1: ["-a", 1]}},
            "batch_size": {
                "by": "z",
                "values": {1: {"by_gpu_memory_gib": {7.5: 8, 16: 32}}},
                "default": search,
            },
        },
        **{
            "gpus": [0, 1],
            "env": {"A": 1},
            "secrets": ["B"],
            "workdir": "w",
            "timeout_s": 5,
            "probe": True,
            "nodes": 1,
            "was": ["old"],
            "if_installed": True,
            "needs": ["disk"],
        },
        **{
            "sampling": {"margin_after_s": "{ratio}"},
            "cooldown": {"min_s": 1},
            "before": [["a"]],
            "after": [["b"]],
        },
        **{"keep": ["*.txt"], "keep_limit_mb": 1, "output_limit_mb": 1, "data": ["d"]},
        "tuning": {"turbo": False},
        "container": {"image": "{built}", "ulimits": {"memlock": -1}, "entrypoint": [], "init": True},
        "parser": {"name": "regex", "pattern": "(?P<loss>.{2})"},
    }
    suite = {
        **{
            "name": "all",
            "description": "é",
            "schedule": "0 2 * * *",
            "timezone": "Asia/Tokyo",
            "hosts": ["gpu"],
        },
        **{
            "repetitions": {"max": 4, "precision_pct": 1},
            "seed": 1,
            "min_usable_pct": 50,
            "time_budget_s": 9,
        },
        **{
            "stop_at": "06:30",
            "warmup_trials": 1,
            "each_node": True,
            "compare_by": "job",
            "tables": [{"title": "Time", "metrics": ["duration_s"], "baseline": ["host=b"]}],
            "notify": {"env": "HOOK"},
            "confirm": {"bisect": True},
            "metrics": {"p99_ms": {"better": "lower"}},
            "load_every_s": 1,
            "sampling": {"margin_before_s": 1},
            "wait_for_gpus_s": 1,
        },
        "variables": {"sizes": {"default": [1], "choices": [1, 2]}, "ratio": 1.0},
        **{"tuning": {"gpu_clocks_mhz": {"memory": 1, "graphics": 2}}, "cooldown": {"fixed_s": 1}},
        **{"requires": {"min_driver": "550.10"}, "wrappers": {"perf": {"command": ["perf"]}}, "jobs": [job]},
        "resources": {
            **{"pulled": {"image": "i"}, "built": {"build": "{code}", "build_args": {"A": "{pulled}"}}},
            **{
                "venv": {"venv": ["six"]},
                "code": {"repository": "r"},
                "file": {"url": "u", "sha256": "0" * 64},
            },
            **{"made": {"steps": [["make"]], "fresh": True}, "disk": {"disk": "/dev/b"}},
        },
    }
    assert (job.keys(), suite.keys()) == (Job.model_fields.keys(), Suite.model_fields.keys())
    host = Host(labels=["gpu"], gpus=[0, "GPU-1"], hours={"start": "22:00", "end": "06:00"}, allow=["mount"])
    return plan(given={"sizes": "1,2"}, fleet={"b": host, "aa": host}, **suite)


def reordered(pairs):
    """As PostgreSQL's JSONB, which XCom is kept in, returns keys."""
    return dict(sorted(pairs, key=lambda pair: (len(pair[0]), pair[0])))


@pytest.mark.parametrize("as_stored", [dict, reordered])
def test_a_campaign_survives_json_with_each_trial_in_its_place(as_stored):
    before = every_kind_of_field()
    after = Campaign.model_validate(json.loads(before.model_dump_json(), object_pairs_hook=as_stored))
    assert after.model_dump() == before.model_dump()
    assert (list(after.hosts), order(after, "b")) == (list(before.hosts), order(before, "b"))
    assert commands(after) == commands(before)
    assert [case.settings for case in after.cases] == [case.settings for case in before.cases]
