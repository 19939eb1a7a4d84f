import json
import subprocess
from pathlib import Path

from benchfleet.suite.job import Wrapper
from benchfleet.trial.launch.launcher import wrap
from benchfleet.trial.launch.wrappers.strace_summary import OTHERS, Summary
from tests.servers.needs import fault_of, program, skip_as_broken


def summarise(lines, **limits):
    summary = Summary(**limits)
    summary.add(lines)
    return summary.report()


def test_a_recorded_threaded_reader(data, expected):
    report = summarise((data / "strace/local/strace.out").read_text().splitlines(), folders=["/data"])
    read = {Path(name).name: file["bytes_read"] for name, file in report["files"].items() if file["reads"]}
    assert read == expected["strace_bytes_read"] | {"job.py": 2083}
    assert report["files"]["/data/model.ckpt"]["bytes_written"] == 300
    traffic = sorted((socket["bytes_read"], socket["bytes_written"]) for socket in report["sockets"].values())
    assert traffic == [(3, 9), (9, 3)]
    assert [(read["file"], read["reads"]) for read in report["most_repeated"]] == [("/data/job.py", 3)]


def test_content_that_looks_like_a_result_and_calls_that_fail():
    report = summarise(
        [
            '7 read(3</a>, "x) = 99 \\"", 512) = 9',
            "7 read(3</a>, 0x7f, 512) = -1 EAGAIN (Resource temporarily unavailable)",
            '7 write(4<UNIX-STREAM:[1->2,"/run/s"]>, "hi", 2) = 2',
        ]
    )
    assert (report["files"]["/a"]["bytes_read"], report["failed_calls"]) == (9, {"read": 1})
    assert report["sockets"]['UNIX-STREAM:[1->2,"/run/s"]']["bytes_written"] == 2


def test_the_summary_is_bounded_and_says_what_it_left_out():
    lines = [f'7 pread64(3</f{number}>, "same", 4, 0) = 4' for number in range(50)] * 2
    report = summarise(lines, max_targets=3, max_signatures=5)
    assert list(report["files"]) == ["/f0", "/f1", "/f2", OTHERS]
    assert sum(file["bytes_read"] for file in report["files"].values()) == 400
    assert (len(report["most_repeated"]), report["reads_not_remembered"]) == (5, 90)


def test_a_traced_job_keeps_its_exit_code_and_leaves_only_the_summary(tmp_path):
    if fault := fault_of(program("strace"), "true"):  # A container may forbid tracing.
        skip_as_broken("strace", fault)
    trial_dir, shard = tmp_path / "it's a trial", tmp_path / "données" / "shard <1>"
    trial_dir.mkdir()
    shard.parent.mkdir()
    shard.write_text("12345")
    job = ["sh", "-c", 'cat "$0"; cat "$0"; exit 3', str(shard)]
    wrapped = wrap("strace", Wrapper(paths=[str(shard.parent)]), job, trial_dir)
    finished = subprocess.run(wrapped.command, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout, wrapped.needs_root) == (3, "1234512345", False)
    assert list(trial_dir.iterdir()) == wrapped.files
    ((name, file),) = json.loads(wrapped.files[0].read_text())["files"].items()
    assert (name, file["opens"], file["bytes_read"], file["repeated_bytes"]) == (str(shard), 2, 10, 5)
