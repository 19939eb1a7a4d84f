import subprocess
from pathlib import Path

import pytest

from benchfleet.errors import BenchfleetError
from tests.servers.process import free_port


def git(folder, *arguments):
    settings = [
        "-c",
        "user.name=Tester",
        "-c",
        "user.email=t@example.org",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.check_output(["git", *settings, *arguments], cwd=folder, text=True).strip()


def commit(folder, text):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-q", "-b", "main")
    (folder / "train.py").write_text(text)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", text)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def origin(lab):
    commit(lab.site.suite_dir / "origin", "first")
    return lab.site.suite_dir / "origin"


def test_a_branch_is_fixed_for_a_campaign_and_moves_for_the_next(lab, origin):
    resources = {"code": {"repository": "{suite_dir}/origin", "revision": "main"}}
    first, tonight = git(origin, "rev-parse", "HEAD"), lab.plan(resources)
    second = commit(origin, "second")
    assert [lab.provide(tonight, host).commits for host in "ab"] == [{"code": first}] * 2
    assert lab.provide(tonight).actions[0].detail.startswith("reused")

    tomorrow = lab.provide(lab.plan(resources))
    assert tomorrow.commits == {"code": second}
    assert Path(tomorrow.values["code"], "train.py").read_text() == "second"


def test_each_case_gets_its_own_revision_with_submodules(lab, origin):
    commit(lab.folder / "library", "library")
    git(origin, "submodule", "add", "-q", str(lab.folder / "library"))
    tagged = commit(origin, "tagged")
    git(origin, "tag", "-am", "release", "v1")
    proposed = commit(origin, "proposed")
    git(origin, "update-ref", "refs/pull/1/head", proposed)
    git(origin, "update-ref", "refs/heads/main", tagged)
    resources = {"code": {"repository": f"file://{origin}", "revision": "{revision}"}}
    campaign = lab.plan(resources, matrix={"revision": ["v1", tagged[:9], "pull/1/head"]})

    provided = [lab.provide(campaign, case=case) for case in range(3)]
    assert [each.commits["code"] for each in provided] == [tagged, tagged, proposed]
    assert Path(provided[0].values["code"], "library/train.py").read_text() == "library"


def test_an_edited_checkout_is_not_recorded_as_its_commit(lab, origin):
    campaign = lab.plan({"code": {"repository": "origin"}})
    clean = lab.provide(campaign)
    Path(clean.values["code"], "train.py").write_text("edited")
    assert lab.provide(campaign).commits["code"] == f"{clean.commits['code']}-dirty"


def test_what_the_plan_missed_fails_only_its_own_cases(lab, origin):
    resources = {"code": {"repository": "origin", "revision": "{revision}"}}
    campaign = lab.plan(resources, matrix={"revision": ["later", "main"]})
    git(origin, "branch", "later")
    with pytest.raises(BenchfleetError, match=r"resource code: hosts could differ.*no 'later'"):
        lab.provide(campaign, case=0)
    assert lab.provide(campaign, case=1).commits


def test_a_lone_host_resolves_what_the_plan_missed_once(lab, origin):
    campaign = lab.plan({"code": {"repository": "origin", "revision": "later"}}, hosts=["a"])
    git(origin, "checkout", "-qb", "later")
    first = lab.provide(campaign).commits
    assert commit(origin, "second") != first["code"]
    assert lab.provide(campaign).commits == first


@pytest.mark.parametrize("revision", ["main", "a" * 40])
def test_credentials_reach_neither_pins_nor_errors(lab, revision):
    url = f"http://me:s3cr3t@127.0.0.1:{free_port()}/code.git"
    campaign = lab.plan({"code": {"repository": url, "revision": revision}})
    with pytest.raises(BenchfleetError, match=r"code\.git") as failure:
        lab.provide(campaign)
    assert "s3cr3t" not in f"{failure.value} {campaign.pins}"


def test_a_bisection_keeps_only_its_latest_checkouts_and_builds_and_no_one_elses(lab, origin):
    resources = {"code": {"repository": "origin"}, "built": {"steps": [["cp", "{code}/train.py", "."]]}}
    commits = [commit(origin, f"change {number}") for number in range(8)]
    bisection, nightly = lab.plan(resources), lab.plan(resources)

    def built_at(campaign, number):
        campaign.pins = {key: {"commit": commits[number]} for key in campaign.pins}
        return Path(lab.provide(campaign).values["built"])

    shared = built_at(bisection, 0)
    assert built_at(nightly, 0) == shared
    folders = [built_at(bisection, number) for number in range(1, 8)]
    assert [folder.exists() for folder in (shared, *folders)] == [True] + [False] * 3 + [True] * 4
    assert len(list((lab.folder / "a/resources/code").glob("*/made"))) == 5
    assert (built_at(bisection, 1) / "train.py").read_text() == "change 1"
