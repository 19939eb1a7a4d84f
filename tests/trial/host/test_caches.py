import os

import pytest

from benchfleet.trial.host.tuning import drop_caches
from tests.fakes.host_tree import host_tree, write
from tests.fakes.sudo import commands_run

BOTH = ["drop_caches", "reset_swap"]


def outcome(actions):
    return {action.action: action.done for action in actions}


@pytest.mark.parametrize(
    ("swap_used_mib", "done", "commands"),
    [(100, True, [["swapoff", "/fake-swap"], ["swapon", "/fake-swap"]]), (0, True, []), (8000, False, [])],
)
def test_swap_is_reset_only_where_memory_can_hold_it(root, sudo, swap_used_mib, done, commands):
    host_tree(root, memory_available_mib=8192, swap_used_mib=swap_used_mib)
    assert outcome(drop_caches(BOTH, root, [])) == {"drop_caches": True, "reset_swap": done}
    assert commands_run(sudo) == [["sync"], *commands]
    assert (root / "proc/sys/vm/drop_caches").read_text() == "3"


@pytest.mark.parametrize("allowed", [[], BOTH], ids=["not allowed", "sudo refuses"])
def test_without_privilege_the_jobs_own_files_are_evicted(root, tmp_path, monkeypatch, allowed):
    files, evicted = [tmp_path / "data/a", tmp_path / "data/deep/b"], []
    for file in files:
        write(file, "x")
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, *how: evicted.append((os.fstat(fd).st_ino, *how)))
    actions = drop_caches(allowed, host_tree(root, swap_used_mib=1), [tmp_path / "data"])
    assert outcome(actions) == {"drop_caches": False, "evict_data": True, "reset_swap": False}
    assert set(evicted) == {(file.stat().st_ino, 0, 0, os.POSIX_FADV_DONTNEED) for file in files}


def test_missing_data_is_named(root, tmp_path):
    evicted = drop_caches([], host_tree(root), [tmp_path / "absent"])[1]
    assert (evicted.done, "absent" in evicted.detail) == (False, True)
