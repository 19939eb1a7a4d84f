import zipfile
from pathlib import Path

import pytest

from benchfleet.errors import BenchfleetError
from benchfleet.trial.resources.venv import Requirements


@pytest.fixture
def release(lab):
    """Publishes a wheel where pip, but not the suite, looks."""
    (index := lab.folder / "index").mkdir()
    lab.site.env["PIP_FIND_LINKS"] = str(index)

    def release(name, version, requires=None):
        record = f"{name}-{version}.dist-info"
        needs = f"Requires-Dist: {requires}\n" if requires else ""
        with zipfile.ZipFile(index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", version)
            wheel.writestr(
                f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
            )
            wheel.writestr(
                f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{record}/RECORD", "")

    return release


@pytest.mark.heavy
def test_even_an_indirect_package_is_fixed_for_a_campaign_and_moves_for_the_next(lab, release):
    release("my_model", "1.0", requires="kernels")
    release("kernels", "1.0")
    lab.write("requirements.txt", "my-model\n")
    resources = {"env": {"venv": ["-r", "requirements.txt"]}}
    tonight = lab.plan(resources)
    release("kernels", "2.0")

    provided = lab.provide(tonight)
    assert provided.packages["env"].items() >= {"my-model": "1.0", "kernels": "1.0"}.items()
    assert next(Path(provided.values["env"]).rglob("kernels.py")).read_text() == "1.0"
    assert lab.provide(tonight).values == provided.values
    assert lab.provide(lab.plan(resources)).packages["env"]["kernels"] == "2.0"


@pytest.mark.heavy
def test_packages_that_nothing_fixed_are_refused_and_named(lab, release):
    steps = {"steps": [["sh", "-c", "echo my_model==1.0 > requirements.txt"]]}
    campaign = lab.plan({"list": steps, "env": {"venv": ["-r", "{list}/requirements.txt"]}})
    release("my_model", "1.0", requires="kernels")
    release("kernels", "1.0")
    with pytest.raises(BenchfleetError, match=r"could differ.*add them: kernels==1.0 \(it depends on list"):
        lab.provide(campaign)


@pytest.mark.parametrize(("pip", "upgrades"), [("20.1.1", 1), ("22.0.4", 1), ("22.2", 0), ("24.0", 0)])
def test_a_pip_that_cannot_report_its_choice_is_upgraded_before_it_is_asked(lab, pip, upgrades):
    """The stand-in for an old Python makes environments that have its pip, and notes what pip is asked."""
    python = lab.write(
        "old/python",
        f"""#!/bin/sh
        if [ "$2" = venv ]; then
            mkdir -p "$3/bin" "$3/lib/python3.7/site-packages/pip-{pip}.dist-info"
            cp "$0" "$3/bin/python"
        elif [ "$3" = pip ]; then
            echo "$5" >> ~/asked
            [ "$7" != --report ] || echo '{{"install": []}}' > "$8"
        fi""",
    )
    python.chmod(0o755)
    lab.provide(lab.plan({"env": {"venv": ["kernels"], "python": "old/python"}}))
    upgrade = ["--upgrade"] * upgrades
    assert (lab.folder / "asked").read_text().split() == [*upgrade, "--dry-run", *upgrade, "--constraint"]


def test_nested_files_wheels_and_folders_are_inputs(lab):
    files = {
        "lists/all.txt": "-r base.txt # ignored\n-e ./package[extra]",
        "lists/base.txt": "A_b == 1\nc==2.*",
    }
    paths = {lab.write(name, text) for name, text in (files | {"own.whl": ""}).items()}
    paths.add(lab.write("package/setup.py", "").parent)
    lab.write("ignored", "")
    stated = Requirements(lab.site.suite_dir).read(["--requirement=lists/all.txt", "own.whl", "d>=1", "e==3"])
    assert (stated.paths, stated.exact) == (paths, {"a-b", "e"})
