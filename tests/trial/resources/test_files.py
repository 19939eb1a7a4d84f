import base64
import hashlib
import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from benchfleet.errors import BenchfleetError
from benchfleet.suite.fleet import Host
from benchfleet.trial.host import helper
from benchfleet.trial.resources.base import KEEP_UNUSED_S, Cache

SHA256 = hashlib.sha256(b"weights").hexdigest()


@pytest.fixture
def url():
    class Weights(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cr3t').decode()}"
            self.send_response(200 if known else 401)
            self.end_headers()
            self.wfile.write(b"weights")

    with HTTPServer(("127.0.0.1", 0), Weights) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://me:s3cr3t@127.0.0.1:{server.server_port}/model.bin?signature=s3cr3t2"
        server.shutdown()


def test_a_download_is_reused_until_something_changes_it(lab, url):
    campaign = lab.plan({"weights": {"url": url, "sha256": SHA256}})
    first = lab.provide(campaign)
    assert "s3cr3t" not in first.model_dump_json()
    assert lab.provide(campaign).values == first.values
    Path(first.values["weights"]).write_text("overwritten")
    assert Path(lab.provide(campaign).values["weights"]).read_text() == "weights"


def test_a_wrong_checksum_gives_the_right_one(lab, url):
    with pytest.raises(BenchfleetError, match=f"model.bin has sha256 {SHA256}") as failure:
        lab.provide(lab.plan({"weights": {"url": url, "sha256": "0" * 64}}))
    assert "s3cr3t" not in str(failure.value)


def test_steps_run_again_only_when_what_they_start_from_changes(lab):
    source = lab.write("source/main.c", "one")
    resources = {
        "built": {"copy_from": "source", "steps": [["cp", "main.c", "a $(b)"]]},
        "packed": {"steps": [["cp", "{built}/a $(b)", "packed"]]},
    }
    first = lab.provide(lab.plan(resources)).values
    assert lab.provide(lab.plan(resources)).values == first
    source.write_text("two")
    assert Path(lab.provide(lab.plan(resources)).values["packed"], "packed").read_text() == "two"


def test_fresh_rebuilds_once_in_each_campaign_with_all_that_needs_it(lab):
    resources = {
        "built": {"steps": [["true"]], "fresh": True},
        "next": {"steps": [["true"]], "needs": ["built"]},
    }
    tonight = lab.plan(resources)
    first = lab.provide(tonight).values
    assert lab.provide(tonight).values == first
    assert not set(lab.provide(lab.plan(resources)).values.values()) & set(first.values())


def test_a_killed_step_shows_its_last_output_and_starts_again_clean(lab):
    script = lab.write(
        "build.sh", 'touch half; echo "using hunter2-token" >&2; test -e "$0.ok" || kill -9 $$; '
    )
    campaign = lab.plan({"built": {"steps": [["mkdir", "once"], ["sh", "{suite_dir}/build.sh"]]}})
    with pytest.raises(
        BenchfleetError, match=r"resource built: `sh .*build.sh` exited with -9\nusing \*\*\*"
    ):
        lab.provide(campaign)
    lab.write("build.sh.ok", "")
    first = Path(lab.provide(campaign).values["built"])
    assert list((lab.folder / "a").rglob("half")) == [first / "half"]
    script.write_text("touch edited")
    assert Path(lab.provide(campaign).values["built"], "edited").exists()


def test_a_folder_named_inside_a_script_is_an_input(lab):
    resources = {"built": {"steps": [["sh", "-c", "cp {suite_dir}/source/* .; true"]]}}
    for text in ("one", "two"):
        lab.write("source/main.c", text)
        assert Path(lab.provide(lab.plan(resources)).values["built"], "main.c").read_text() == text


def test_a_placeholder_of_the_trial_is_refused(lab):
    with pytest.raises(BenchfleetError, match=r"resource built: \{trial_dir\} is not known"):
        lab.provide(lab.plan({"built": {"steps": [["ls", "{trial_dir}"]]}}))


def test_versions_long_unused_make_room_for_a_new_one(tmp_path):
    cache = Cache(tmp_path, "code")
    old, recent = (cache.folder(version, Path.touch)[0] for version in (1, 2))
    long_ago_s = old.stat().st_mtime - KEEP_UNUSED_S - 1
    os.utime(old.parent / "made", (long_ago_s, long_ago_s))
    cache.folder(3, Path.touch)
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_disk_is_mounted_once_and_only_where_allowed(lab, monkeypatch):
    mounts, point = lab.write("proc/mounts", ""), lab.site.suite_dir / "mnt/benchfleet/data1"
    sudo = lab.write("bin/sudo", f'#!/bin/sh\necho "$4 {point} ext4 ro,nosuid 0 0" >> {mounts}\n')
    sudo.chmod(0o755)
    monkeypatch.setenv("PATH", str(sudo.parent))
    monkeypatch.setattr(helper, "ROOT", lab.site.suite_dir)
    campaign = lab.plan({"data": {"disk": "/dev/data1"}})
    with pytest.raises(BenchfleetError, match="add `mount`"):
        lab.provide(campaign)
    assert mounts.read_text() == ""

    lab.site = replace(lab.site, entry=Host(allow=["mount"]))
    assert lab.provide(campaign).values == lab.provide(campaign).values == {"data": str(point)}
    assert len(mounts.read_text().splitlines()) == 1
    mounts.write_text(f"/dev/other {point} ext4 ro 0 0\n")
    with pytest.raises(BenchfleetError, match="unmount"):
        lab.provide(campaign)
