from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from benchfleet.importers.base import ImportOptions, Messages
from benchfleet.importers.csv_rows import read_rows

HEADER = "job,started_at,duration_s\n"
ROW = {"job": "lenet", "started_at": datetime(2024, 3, 15, 14, 5, tzinfo=UTC), "duration_s": 1234.5}


@pytest.fixture
def read(write):
    def read(text, **options):
        path, messages, rows = write("old.csv", text), Messages(), []
        with messages.reading(path):
            rows += read_rows(path, ImportOptions(**options), messages)
        return rows, "\n".join(messages.problems)

    return read


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("job", "duration"), [("café", "1234.5"), ("lenet", "1\N{NO-BREAK SPACE}234.5")])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, job, duration):
    path = tmp_path / "old.csv"
    path.write_text(f"{HEADER}{job},2024-03-15 14:05,{duration}\n", encoding=encoding)
    with (messages := Messages()).reading(path):
        assert list(read_rows(path, ImportOptions(), messages)) == []
    assert "--encoding" in messages.problems[0]
    assert list(read_rows(path, ImportOptions(encoding=encoding), Messages())) == [ROW | {"job": job}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "ascii"])
def test_a_wrong_encoding_is_named(read, encoding):
    rows, problems = read(HEADER + "café,2024-01-02,1", encoding=encoding)
    assert rows == [] and f"not {encoding} text" in problems


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "lenet,2024-03-15T14:05:00Z,1234.5",
        "\ufeffJob;Started At;Duration (s);\r\nlenet;15.03.2024 14:05;1.234,5;\r\n;;;\r\n",
        'Nightly, by job\n\nduration_s, job, started_at\n\n"1,234.5", lenet , "3/15/2024 2:05 PM"\n',
        "job\tstarted_at\tduration_s\twho\rlenet\t15 Mar 2024 15:05:00 +01:00\t1\u00a0234,5\tAda\r",
        HEADER + "lenet,1710511500,1.2345E+03\n",
        HEADER + "lenet,2024/03/15 14:05 UTC,1234.5\n",
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == ([ROW], "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + "a,01/02/2024,1", "line 2: started_at is '01/02/2024': the day or the month"),
        (HEADER + 'a,2024-01-02,"1,234"', "--decimal"),
        ("job;started_at;duration_s\na;2024-01-02;1.234", "--decimal"),
        (HEADER + "a,45366.0868,1", "expected a date"),
        (HEADER + "a,2024-01-02,12 ms", "without a unit"),
        (HEADER + "a,2024-01-02,inf", "finite"),
        (HEADER + "a,2024-01-02,12,5", "4 values for 3 columns"),
        (HEADER + "Total,,12", "started_at is empty"),
        (HEADER + "caf\ufffd,2024-01-02,1", "UTF-8"),
        ("job,started_at,duration_s,batch_size\na,2024-01-02,1,2.5", "whole number"),
        ("job,started_at,duration_s,status\na,2024-01-02,1,faild", "did you mean 'failed'"),
        ("job,started_at,seconds\na,2024-01-02,1", "no column is a metric"),
        ("job,date,duration_s\na,2024-01-02,1", "no column started_at"),
        ("job,started_at,loss,Loss\na,2024-01-02,1,2", "two columns"),
        ('job,started_at,loss,note\na,2024-01-02,1,"open\na,2024-01-03,1,\n', "check the quotes"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_cause(read, text, cause):
    rows, problems = read(text)
    assert rows == []
    assert "old.csv, line " in problems and cause in problems


def test_other_rows_or_an_option_settle_what_is_ambiguous(read):
    text = "job;started_at;duration_s\na;01/02/2024;1.234\n"
    settled = {"job": "a", "started_at": datetime(2024, 2, 1, tzinfo=UTC), "duration_s": 1234}
    assert read(text + "a;13/02/2024;12,5\n")[0][0] == settled
    assert read(text, date_order="dmy", decimal_mark=",")[0] == [settled]


def test_a_time_without_a_zone_is_in_the_one_given(read):
    assert read(HEADER + "lenet,2024-03-15 15:05,1234.5", timezone=ZoneInfo("Europe/Paris"))[0] == [ROW]


def test_a_column_can_be_a_metric_of_the_jobs_own(read):
    rows, problems = read(
        "job;started_at;metrics.reward\nlenet;2024-03-15 14:05;-2,5\nlenet;2024-03-15;1e200"
    )
    assert [row["metrics"] for row in rows] == [{"reward": -2.5}] and "line 3" in problems
