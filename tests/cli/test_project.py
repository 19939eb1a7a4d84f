import pytest

from benchfleet.cli.plan import checked, init
from benchfleet.errors import BadInput
from benchfleet.quality.rules import read_rules


def test_a_new_project_plans_its_first_suite_with_its_own_files(tmp_path, monkeypatch):
    init(project := tmp_path / "new/project")
    monkeypatch.chdir(project)
    settings, path, _, campaign = checked("demo", None)
    assert path == project / "include/suites/demo.yaml" and campaign.cases
    assert read_rules(settings.include)
    for pattern in (
        "dags/*.py",
        "include/fleet.yaml",
        "include/*/*.sql",
        "include/expectations/*",
        "include/*.json",
    ):
        assert list(project.glob(pattern)), pattern


def test_it_overwrites_nothing_and_adds_what_is_missing(tmp_path):
    init(tmp_path)
    fleet, suite, link = (
        tmp_path / "include" / n for n in ("fleet.yaml", "suites/demo.yaml", "suite.schema.json")
    )
    fleet.write_text("mine")
    suite.unlink()
    link.unlink()
    link.symlink_to(tmp_path / "elsewhere")
    init(tmp_path)
    assert (fleet.read_text(), suite.exists(), link.exists()) == ("mine", True, False)


def test_a_file_in_the_way_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="name a folder"):
        init(tmp_path / "file")
