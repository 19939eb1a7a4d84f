import pytest

from benchfleet.errors import BadInput
from benchfleet.suite.variables import Variable
from tests.suite.planning import commands, plan


def values(campaign):
    return [tuple(case.parameters.values()) for case in campaign.cases]


def test_an_exclusion_needs_all_its_keys_to_match_and_any_of_each_list():
    job = {
        "matrix": {"a": [1, 2, 3], "b": ["x", "y"]},
        "exclude": [{"a": [1, 2], "b": "y"}, {"a": 3, "b": "x"}],
    }
    assert values(plan(job)) == [(1, "x"), (2, "x"), (3, "y")]


def test_exclude_and_only_match_variables_which_stay_out_of_the_case():
    job = {"matrix": {"a": [1, 2, 3]}, "exclude": [{"ratio": 1, "a": 1}], "only": {"a": [1, 2], "on": True}}
    variables = {"ratio": 0.5, "on": True}
    assert values(plan(job, variables=variables)) == [(1,), (2,)]
    assert values(plan(job, {"ratio": "1"}, variables=variables)) == [(2,)]
    with pytest.raises(BadInput, match="no case"):
        plan(job, {"on": "false"}, variables=variables)


def test_derived_values_pick_values_and_argument_lists_in_any_order():
    derived = {
        "flags": {"by": "kind", "values": {"g8": ["--nccl", "--epochs={epochs}"]}, "default": []},
        "kind": "g{gpu_count}",
        "epochs": {"by": "gpu_count", "values": {1: 60, 8: {"by": "long", "values": {True: 90, False: 80}}}},
    }
    job = {"matrix": {"gpu_count": [1, 8]}, "derived": derived, "command": ["run", "{flags}", "{epochs}"]}
    campaign = plan(job, variables={"long": False})
    assert commands(campaign) == [["run", "60"], ["run", "--nccl", "--epochs=80", "80"]]
    assert [case.settings.gpus for case in campaign.cases] == [1, 8]


def test_a_case_needs_only_the_resources_of_its_own_branch():
    resources = {"code": {"repository": "r"}, "built": {"steps": [["make", "{code}"]]}}
    derived = {"program": {"by": "own", "values": {True: "{built}/run", False: "run"}}}
    job = {"matrix": {"own": [True, False]}, "derived": derived, "command": ["{program}"]}
    assert [case.resources for case in plan(job, resources=resources).cases] == [["code", "built"], []]


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        (1, "7", 7),
        (0.5, 1, 1.0),
        (False, "true", True),
        ("a", 7, "7"),
        ([1], " 1, 8, ", [1, 8]),
        (["a"], "b", ["b"]),
    ],
)
def test_a_variable_has_the_type_of_its_default_from_a_command_line_or_a_form(default, given, expected):
    variable = Variable(default=default)
    assert repr(variable.parse(given)) == repr(variable.parse(variable.for_form(given))) == repr(expected)


@pytest.mark.parametrize(
    ("default", "given"), [(1, "1.5"), (1, True), (0.5, "nan"), (False, "maybe"), ("a", ["b"]), ("a", "b\0")]
)
def test_a_value_of_another_type_is_refused(default, given):
    with pytest.raises(BadInput, match="is not"):
        Variable(default=default).parse(given)


def test_choices_keep_their_own_types_and_suggest_the_nearest():
    variable = Variable(default="auto", choices=["auto", 64])
    assert variable.parse("64") == 64
    with pytest.raises(BadInput, match="did you mean 'auto'"):
        variable.parse("atuo")


def test_a_case_is_what_was_asked_for_and_nothing_else():
    def case_id(job=None, given=None, **suite):
        job = {"command": ["run", "{epochs}"], "gpus": 0, "model": "m"} | (job or {})
        variables = {"epochs": 1, "unread": 1, "gpu_count": 1, "model": "n"}
        return plan(job, given, variables=variables, **suite).cases[0].id

    same = [
        case_id(),
        case_id(given={"epochs": "1", "unread": 2, "gpu_count": 2, "model": "o"}),
        case_id(
            {"command": ["newer", "{epochs}"], "timeout_s": 5, "env": {"A": "b"}}, repetitions=9, key="other"
        ),
    ]
    assert len(set(same)) == 1
    assert (
        len({same[0], case_id(given={"epochs": 2}), case_id({"name": "other"}), case_id(name="other")}) == 4
    )


@pytest.mark.parametrize("owner", ["suite", "job"])
def test_choosing_more_values_for_an_axis_keeps_each_cases_history(owner):
    declared = {"variables": {"models": ["a"]}}
    job = {"matrix": {"model": "{models}"}} | (declared if owner == "job" else {})
    few, more = (plan(job, {"models": m}, **declared if owner == "suite" else {}) for m in ("a", "a,b"))
    assert few.cases[0].id == more.cases[0].id


@pytest.mark.parametrize(("cards", "gpus"), [("4,5,6", [[4], [4, 5]]), ("", [1, 2])])
def test_gpu_count_takes_the_first_of_the_named_gpus(cards, gpus):
    job = {"matrix": {"gpu_count": [1, 2]}, "gpus": "{cards}"}
    assert [case.settings.gpus for case in plan(job, {"cards": cards}, variables={"cards": []}).cases] == gpus


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"matrix": {"batch_size": [8]}, "batch_size": 16}, "batch_size: differs"),
        ({"matrix": {"gpu_count": [2]}, "gpus": 1}, "gpus: differs"),
        ({"matrix": {"gpu_count": [2]}, "gpus": [3]}, "name at least as many"),
        ({"gpus": 3, "global_batch_size": 32}, "doesn't divide among 3"),
        ({"matrix": {"a": [1]}, "derived": {"a": 2}}, "two meanings"),
    ],
)
def test_a_label_that_would_not_be_what_ran_is_refused(job, message):
    with pytest.raises(BadInput, match=message):
        plan(job)


def test_a_job_changes_only_its_own_cooldown_and_sampling():
    own = {"cooldown": {"min_s": "{rest_s}"}, "sampling": {"margin_after_s": 2}}
    jobs = [{"name": "a", "command": ["run"]} | own, {"name": "b", "command": ["run"]}]
    shared = {"cooldown": {"max_s": 99}, "sampling": {"margin_before_s": 1}}
    found = [
        (
            case.suite.cooldown.min_s,
            case.suite.cooldown.max_s,
            sampling.margin_before_s,
            sampling.margin_after_s,
        )
        for case in plan(jobs=jobs, variables={"rest_s": 60}, **shared).cases
        for sampling in [case.settings.sampling]
    ]
    assert found == [(60, 99, 1, 2), (0, 99, 1, 0)]


def test_speedups_make_another_case_whatever_their_order_and_none_leave_it_as_it_is():
    def case(probe):
        return plan({"probe": probe}).cases[0]

    plain, fast = case(True), case({"apply": ["compile", "bf16"]})
    assert (fast.parameters, fast.settings.probe.apply) == (
        {"probe.apply": "bf16,compile"},
        ["bf16", "compile"],
    )
    assert plain.id == case({"apply": []}).id == case(False).id != fast.id
    assert fast.id == case({"apply": "bf16, compile"}).id == plain.applying(["bf16", "compile"]).id
    assert (plain.settings.probe.apply, case(False).applying(["tf32"]).settings.probe.apply) == (
        None,
        ["tf32"],
    )


def test_a_matrix_can_choose_the_speedups():
    cases = plan({"matrix": {"more": ["none", "compile,bf16"]}, "probe": {"apply": ["tf32", "{more}"]}}).cases
    assert [case.settings.probe.apply for case in cases] == [["tf32"], ["tf32", "bf16", "compile"]]


@pytest.mark.parametrize("apply", [["compiled"], "{name}"])
def test_an_unknown_speedup_is_refused(apply):
    with pytest.raises(BadInput, match="unknown speed-up 'compiled'; did you mean 'compile'"):
        plan({"probe": {"apply": apply}}, variables={"name": "compiled"})
