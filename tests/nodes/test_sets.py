"""Sets of SSH hosts, as a fleet names them and a campaign plans on them."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from benchfleet.airflow.connections import backend_of
from benchfleet.errors import BadInput
from benchfleet.settings import Settings
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.suite.suite import Suite
from tests.servers.needs import program

HOSTS = {
    "a": {"ssh": {"target": "me@alias", "options": ["-F", "none", "-oHostName=a.invalid"]}},
    "b": {"ssh": "b.invalid", "address": "b-fast.invalid", "python": "/opt/python"},
    "c": {"ssh": "c.invalid"},
    "worker": {},
    "pool": {"ssh": "login.invalid", "slurm": {}},
}
NIGHTS = {"start": "22:00", "end": "06:00"}


def fleet(**hosts):
    return Fleet(hosts=HOSTS | {"lab": {"nodes": ["a", "b", "c"]}} | hosts)


def planned(host, **job):
    suite = Suite(name="s", hosts=[host], jobs=[{"name": "j", "command": ["true", "{node_rank}"]} | job])
    return Campaign.plan(
        suite, Path("s.yaml"), fleet(), CampaignRequest(), "key", datetime.now(UTC), "manual"
    )


def test_a_job_takes_the_first_hosts_each_with_its_own_entry_and_address(tmp_path):
    program("ssh")  # It resolves the alias.
    stored = planned("lab", nodes=2).without_env_values().model_dump_json()
    entry = Campaign.model_validate_json(stored).trial("lab", 0).entry
    members = backend_of(Settings(tmp_path, tmp_path), "lab", Host(**entry.model_dump()))._members
    assert [(member.node, member.address, member.entry.python) for member in members] == [
        ("a", "a.invalid", None),
        ("b", "b-fast.invalid", "/opt/python"),
    ]


@pytest.mark.parametrize(
    ("host", "job", "said"),
    [
        ("lab", {"nodes": "{n}", "matrix": {"n": [2, 4]}}, "nodes: is 4, and lab is a set of 3"),
        ("a", {"nodes": 2}, "nodes: is 2, and a is one machine"),
        ("lab", {"nodes": 3, "gpus": 2, "global_batch_size": 8}, "doesn't divide among 6 GPUs"),
    ],
)
def test_a_job_that_does_not_fit_is_refused_at_planning(host, job, said):
    with pytest.raises(BadInput, match=said):
        planned(host, **job)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"nodes": ["a", "wroker"]}, "'wroker' is no host in fleet.yaml; did you mean 'worker'"),
        *(({"nodes": [name]}, f"{name} is not an SSH host") for name in ("worker", "local", "pool", "lab")),
        ({"nodes": ["a", "a"]}, "names a host twice"),
        ({"nodes": ["a"], "allow": ["turbo"]}, "`allow` doesn't go with `nodes`"),
    ],
)
def test_a_set_that_makes_no_sense_is_refused(entry, said):
    with pytest.raises(ValueError, match=said):
        fleet(other=entry)


def test_a_set_keeps_to_its_hosts_hours_and_is_drained_with_one_of_them():
    lab = fleet(b={"ssh": "b.invalid", "hours": NIGHTS, "drained": "A fan is broken."}).hosts["lab"]
    assert (lab.hours.start.hour, lab.drained) == (22, "b: A fan is broken.")
    with pytest.raises(ValueError, match="`hours` differ"):
        fleet(b=HOSTS["b"] | {"hours": NIGHTS}, c=HOSTS["c"] | {"hours": NIGHTS | {"end": "07:00"}})
