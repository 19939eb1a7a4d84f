import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchfleet.trial.launch.output import COLUMNS, JobOutput
from benchfleet.trial.secrets import Secrets

SECRETS = Secrets(["hunter2hunter2", "first line\nsecond line"])


def saved(chunks, **options):
    with tempfile.TemporaryDirectory() as folder:
        output = JobOutput(Path(folder, "log"), SECRETS, **options)
        for chunk in chunks:
            output.add(*chunk if isinstance(chunk, tuple) else ("stdout", chunk))
        output.close()
        return Path(folder, "log").read_bytes()


@given(st.sets(st.integers(0, 60)))
def test_secrets_are_masked_however_the_output_is_split(cuts):
    text, edges, echoed = b"a hunter2hunter2 b\rfirst line\nsecond line\n\xff end", sorted({0, 99, *cuts}), []
    chunks = [text[start:end] for start, end in pairwise(edges)]
    assert saved(chunks, echo=echoed.append) == b"a *** b\r***\n***\n\xff end\n"
    assert "hunter2" not in "".join(echoed)


@pytest.mark.parametrize("cut", [1, 7, 13])
def test_a_secret_is_masked_where_an_endless_line_is_cut(cut):
    padding, secret = b"x" * 2**20, b"hunter2hunter2"
    assert saved([padding + secret[:cut], secret[cut:] + b"\n"]) == padding + b"***\n"


def test_the_streams_do_not_tear_each_others_lines():
    assert saved([b"hunter2", ("stderr", b"warning\n"), b"hunter2\n"]) == b"warning\n***\n"


def test_past_the_limit_the_start_and_the_end_are_kept_and_every_line_is_heard():
    heard, chunks = [], [b"start\n", *[b"x" * 99_999 + b"\n"] * 30, b"end\n"]
    text = saved(chunks, limit_bytes=6, on_lines=heard.append)
    assert text.startswith(b"start\n\n[benchfleet left out 1,951,428 bytes]\n")
    assert (text.endswith(b"x\nend\n"), heard) == (True, chunks)


def test_output_is_still_read_when_the_watcher_or_the_disk_gives_up():
    def gone(_):
        raise BrokenPipeError

    heard = []
    output = JobOutput(Path("/dev/full"), SECRETS, on_lines=heard.append, echo=gone)
    for line in (b"one\n", b"two\n"):
        output.add("stdout", line)
    output.close()
    assert (heard, output.last_line(), output.write_error is not None) == ([b"one\n", b"two\n"], "two", True)


def test_only_a_line_that_is_stretched_across_the_terminal_is_narrowed():
    start, end = "Epoch 0:  25%|", "| 10/40 [00:01<00:03, 9.99it/s, loss=0.5, v_num=0]"
    room = COLUMNS - 1 - len(start + end)
    stretched = f"{start}{'█' * 120:{room}}{end}\r".encode()
    others = b"a" + b" " * 100 + b"b\n" + b"\xff" + b" " * 2000 + b"c\n"
    assert saved([stretched + others]) == f"{start}{'█' * 10:{room // 12}}{end}\r".encode() + others


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([("stdout", b"step 1"), ("stderr", b"ValueError: no data\n")], "ValueError: no data"),
        ([("stderr", b"no data\n"), ("stdout", b"step 1\n")], "no data"),
        ([("stdout", b"Error: no data\n"), ("stderr", b"UserWarning: old\n")], "Error: no data"),
        ([("stderr", b"bad hunter2hunter2\n\n"), ("stdout", b"step 1\n")], "bad ***"),
    ],
)
def test_a_crashs_reason_is_its_error_even_if_earlier_output_arrives_later(tmp_path, chunks, reason):
    output = JobOutput(tmp_path / "log", SECRETS)
    for chunk in chunks:
        output.add(*chunk)
    output.close()
    assert output.last_line() == reason
