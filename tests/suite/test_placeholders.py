import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchfleet.errors import BadInput
from benchfleet.suite.placeholders import BUILT_IN_PLACEHOLDERS, escape, fill, names_in
from benchfleet.trial.resources.provide import pin_key
from tests.suite.planning import commands, plan

texts = st.lists(st.sampled_from([*"{{}}$a_1 ;'\"\n*", "{x}", "{trial_dir}", "$(id)"]), max_size=12).map(
    "".join
)


@given(texts)
@example("${{a}}")
@example("{{a}")
@example("{a}}")
def test_escaped_text_fills_in_as_itself(text):
    assert list(names_in(escape(text))) == []
    assert fill(escape(text), {}) == text


def test_other_braces_are_left_alone():
    assert fill('{"a": {x}} ${HOME} {{x}} {}', {"x": 1}) == '{"a": 1} ${HOME} {x} {}'


@given(texts)
def test_a_value_is_one_argument_and_never_a_template(text):
    derived = {"text": "<{value}>", "listed": ["{value}"]}
    job = {
        "model": "{value}",
        "derived": derived,
        "command": ["run", "{value}", "{text}", "{listed}", "-{model}"],
    }
    campaign = plan(job, {"value": f"v{text}"}, variables={"value": "", "x": 1})
    assert commands(campaign) == [["run", f"v{text}", f"<v{text}>", f"v{text}", f"-v{text}"]]


@pytest.mark.parametrize(
    "job",
    [
        {"command": ["sh", "-c", "echo {value}"]},
        {"command": ["env", "/bin/bash", "-ec", "echo {value}"]},
        {"command": ["bash", "-c", "-o", "pipefail", "--", "echo {value}"]},
        {"command": ["{shell}", "{script}"], "derived": {"shell": ["sh", "-c"], "script": "echo {value}"}},
        {"command": ["echo {value}"], "container": {"image": "i", "entrypoint": ["sh", "-c"]}},
        {"command": ["echo {value}"], "wrapper": "shell"},
        {"before": [["sh", "-c", "echo {value}"]]},
    ],
)
def test_a_value_that_a_shell_would_interpret_is_refused(job):
    suite = {"variables": {"value": "a-1.txt"}, "wrappers": {"shell": {"command": ["sh", "-c"]}}}
    assert plan(job, **suite).cases
    with pytest.raises(BadInput, match="pass it as an argument"):
        plan(job, {"value": "a; b"}, **suite)


def test_any_value_can_be_an_argument_of_a_script():
    job = {"command": ["sh", "-c", 'echo "$1"', "sh", "{value}"]}
    assert commands(plan(job, variables={"value": "a; b"}))[0][-1] == "a; b"


def test_a_list_variable_is_never_a_list_of_arguments():
    with pytest.raises(BadInput, match="use it as a matrix axis"):
        plan({"command": ["run", "{flags}"]}, variables={"flags": ["-a"]})


@pytest.mark.parametrize("name", BUILT_IN_PLACEHOLDERS)
@pytest.mark.parametrize(("kind", "value"), [("variables", 2), ("matrix", [2]), ("derived", 2)])
def test_a_suites_own_value_wins_over_every_built_in(name, kind, value):
    job = {"command": ["run", f"{{{name}}}"]}
    assert commands(plan(job)) == [["run", f"{{{name}}}"]]
    assert commands(plan(job | {kind: {name: value}})) == [["run", "2"]]


@pytest.mark.parametrize("name", BUILT_IN_PLACEHOLDERS)
def test_a_secret_can_take_a_built_in_but_not_a_stored_value_of_its_name(name):
    job = {"env": {"TOKEN": f"{{{name}}}"}}
    assert plan(job).cases
    with pytest.raises(BadInput, match="a secret can't take a value that is stored"):
        plan(job | {"variables": {name: 2}})


def test_braces_in_a_secret_are_refused_without_quoting_it():
    with pytest.raises(BadInput, match=r"env\.TOKEN") as raised:
        plan({"env": {"TOKEN": "a{hunter2}"}})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", BUILT_IN_PLACEHOLDERS)
def test_each_own_value_of_a_built_ins_name_has_a_pin_of_its_own(name):
    job = {"matrix": {name: [1, 2]}, "needs": ["box"]}
    cases = plan(job, resources={"box": {"image": f"model:{{{name}}}"}}).cases
    assert len({pin_key(case.suite.resources["box"], case) for case in cases}) == 2
