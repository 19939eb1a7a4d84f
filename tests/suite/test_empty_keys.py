import pytest

from benchfleet.errors import BadInput
from benchfleet.suite.files import read_fleet, read_suite
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.suite.job import Job
from benchfleet.suite.suite import Suite


def suite_of(tmp_path, text):
    (path := tmp_path / "suite.yaml").write_text(text)
    return read_suite(path)


def optional_keys(block_type, indent):
    names = (name for name, field in block_type.model_fields.items() if not field.is_required())
    return "".join(f"{indent}{name}:\n" for name in names)


def test_every_optional_key_of_a_suite_and_a_job_can_be_left_empty(tmp_path):
    least = "name: a\njobs:\n  - name: b\n    command: [c]\n"
    empty = least + optional_keys(Job, "    ") + optional_keys(Suite, "")
    assert suite_of(tmp_path, empty).model_dump() == suite_of(tmp_path, least).model_dump()


def test_so_can_those_of_the_fleet_and_a_whole_host(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text("hosts:\n  one:\n  two:\n" + optional_keys(Host, "    "))
    assert read_fleet(tmp_path).model_dump() == Fleet(hosts={"one": Host(), "two": Host()}).model_dump()
    path.write_text("hosts:\n")
    assert list(read_fleet(tmp_path).all_hosts()) == ["local"]


def test_a_description_is_text_whatever_it_looks_like(tmp_path):
    variables = "variables: {a: {default: 1, description: }, b: {default: 1, description: 1e3}}"
    suite = suite_of(tmp_path, f"name: a\ndescription: 2026\n{variables}\njobs: [{{name: b, command: [c]}}]")
    assert [suite.description, *(v.description for v in suite.variables.values())] == ["2026", "", "1e3"]


@pytest.mark.parametrize(
    ("job", "error"),
    [
        ("command: ", "command: is required"),
        ("command: [c], tmeout_s: ", "unknown key 'tmeout_s'"),
        ("command: [c], env: {A: }", "env.A: expected one value"),
    ],
)
def test_an_empty_key_that_has_no_default_is_refused(tmp_path, job, error):
    with pytest.raises(BadInput, match=error):
        suite_of(tmp_path, f"name: a\njobs: [{{name: b, {job}}}]")
