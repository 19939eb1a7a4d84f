"""States that the test cluster can't be held in, as `squeue` prints them."""

import pytest

from benchfleet.backends.pool.slurm import allocations_in, hosts_in

NAME = "benchfleet.a.b.c.d.e.1.1798377519"


def line(state, reason="None", nodes="n1", preempted="N/A", limit="10:00", name=NAME):
    return f"7|{state}|{reason}|{nodes}|100|200|800|{preempted}|{limit}|{name}|\n"


@pytest.mark.parametrize(
    ("printed", "state", "cause"),
    [
        (line("RUNNING"), "running", None),
        (line("CONFIGURING"), "waiting", None),
        (line("PENDING", "QOSMaxJobsPerUserLimit", ""), "waiting", None),
        (line("PENDING", "ReqNodeNotAvail, Reserved for maintenance", ""), "waiting", None),
        (line("PENDING", "QOSMaxWallDurationPerJobLimit", ""), "ended", None),
        (line("PENDING", "QOSMaxGRESPerUser", ""), "waiting", None),
        (line("PENDING", "QOSGrpGRES", ""), "waiting", None),
        (line("PENDING", "QOSMinGRES", ""), "ended", None),
        (line("PENDING", "QOSMinCpuNotSatisfied", ""), "ended", None),
        (line("PENDING", "AssocMaxGRESPerNode", ""), "ended", None),
        (line("PENDING", "MaxMemPerLimit", ""), "ended", None),
        (line("PENDING", "DependencyNeverSatisfied", ""), "ended", None),
        (line("PENDING", "ReservationDeleted", ""), "ended", None),
        (line("OUT_OF_MEMORY", "OutOfMemory"), "ended", "out_of_memory"),
        (line("FAILED", "BadConstraints", ""), "ended", None),
        (line("RUNNING", preempted="300"), "ended", "preempted"),
        (line("SUSPENDED"), "ended", "preempted"),
        (line("COMPLETING", "TimeLimit"), "ended", "time_limit"),
        (line("NODE_FAIL"), "ended", "node_failed"),
        (line("CANCELLED"), "ended", "allocation_ended"),
    ],
)
def test_each_state_means_waiting_running_or_a_cause(printed, state, cause):
    [allocation] = allocations_in(printed)
    assert (allocation.state, allocation.cause) == (state, cause)


def test_other_jobs_and_a_login_shells_greeting_are_passed_over():
    others = "Welcome\n" + line("RUNNING", name="train|a.b") + line("RUNNING", name="benchfleet")
    assert [
        it.limit_s for it in allocations_in(others + line("RUNNING") + line("RUNNING", limit="UNLIMITED"))
    ] == [600, None]


def test_a_host_list_is_expanded():
    assert hosts_in("a[08-10,12],b,r[1-2]n[3,5]") == [
        "a08",
        "a09",
        "a10",
        "a12",
        "b",
        "r1n3",
        "r1n5",
        "r2n3",
        "r2n5",
    ]
    assert hosts_in("") == []
