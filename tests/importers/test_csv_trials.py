import gzip
from dataclasses import replace

import pytest

from benchfleet.importers import csv_trials
from benchfleet.importers.stored import batch_keys, stored_imports
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.store.warehouse.load import load

HISTORY = """job,framework,started_at,duration_s
lenet,jax,2024-03-15T02:00Z,10
lenet,jax,2024-03-16T02:00Z,30
lenet,jax,2024-03-16T01:00+02:00,12
lenet,pytorch,2024-03-15T02:00Z,20
"""


def rebuild(store, into):
    ingest, problems = Ingest(replace(into.settings, store_url=store.uri(""))), []
    return ingest.run(stored_imports(store, into.warehouse, problems)).changed, problems


def test_each_utc_day_is_a_campaign_and_labels_make_the_case(home, write):
    home.take("csv", write("a.csv", HISTORY))
    rows = home.rows("SELECT campaign_id, framework, duration_mean_s FROM case_summary ORDER BY 1, 2")
    assert [tuple(row.values()) for row in rows] == [
        ("csv-2024-03-15", "jax", 11),
        ("csv-2024-03-15", "pytorch", 20),
        ("csv-2024-03-16", "jax", 30),
    ]
    assert home.take("csv", write("b/c.csv", HISTORY.replace(",", ";").replace("job", "JOB"))).changed == 0
    assert (len(home.store.children("imports/batches")), len(home.store.children("imports/csv"))) == (1, 2)


def test_names_that_differ_only_in_spelling_are_pointed_out(home, write):
    text = HISTORY + "\x1b[32mlenet\x1b[0m,JAX.,2024-03-17T02:00Z,10\n"
    frameworks, jobs = home.take("csv", write("a.csv", text)).messages.notices
    assert "'JAX.' and 'jax'" in frameworks and "two jobs" in jobs


def test_a_files_verdict_can_only_lower_ours(home, write):
    text = (
        "job,started_at,duration_s,verdict\n"
        "a,2024-01-01,-1,trusted\na,2024-01-02,1,Suspect\na,2024-01-03,1,\n"
    )
    home.take("csv", write("a.csv", text))
    assert [row["verdict"] for row in home.rows()] == ["rejected", "suspect", "trusted"]


def test_rows_with_only_a_date_never_replace_each_other(home, write):
    home.take("csv", write("a.csv", "job,started_at,duration_s\na,2024-01-01,1\na,2024-01-01,1\n"))
    home.take("csv", write("b.csv", "job,started_at,duration_s\na,2024-01-01,2\n"))
    assert sorted(row["duration_s"] for row in home.rows()) == [1, 1, 2]


def test_an_export_of_measured_trials_is_not_counted_again(home, write):
    load(
        home.warehouse, [Measurement(trial_id="t1", campaign_id="c", case_id="k", job="a", verdict="trusted")]
    )
    text = "trial_id,campaign_id,job,started_at,duration_s\nt1,c,a,2024-01-01,1\nt2,d,a,2024-01-01,2\n"
    home.take("csv", write("a.csv", text))
    assert [(row["source"], row["campaign_id"]) for row in home.rows()] == [("benchfleet", "c"), ("csv", "d")]


def test_peers_are_validated_together_wherever_they_are_in_the_file(home, write, monkeypatch):
    monkeypatch.setattr(csv_trials, "BATCH_TRIALS", 2)
    rows = [f"{job},2024-01-01T0{hour}:00,{rate}\n" for hour, rate in enumerate((5, 6, 9000)) for job in "ab"]
    imported = home.take("csv", write("a.csv", "job,started_at,throughput\n" + "".join(rows)))
    assert imported.verdicts == {"trusted": 4, "suspect": 2}
    assert len(home.store.children("imports/batches")) == 2


def test_the_store_rebuilds_the_warehouse_after_a_correction_is_undone(home, new_home, write):
    for text in (HISTORY, HISTORY.replace(",30", ",31"), HISTORY):
        home.take("csv", write("a.csv", text))
    rebuilt = new_home()
    assert (rebuild(home.store, rebuilt), rebuild(home.store, rebuilt)) == ((4, []), (0, []))
    assert [row["duration_s"] for row in home.rows()][2:] == [12, 30]
    for table in ("trials", "unmeasured", "case_summary"):
        query = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert rebuilt.rows(query) == home.rows(query)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b'{"format_version": 99}'), "format version 99"),
        (gzip.compress(b"{}")[:-4], "cut short"),
    ],
    ids=["newer", "cut short"],  # The bytes hold the time, so each test worker would make other ids.
)
def test_an_unreadable_batch_is_named_undoes_no_correction_and_holds_up_no_other(
    home, new_home, write, content, cause
):
    for text in (HISTORY, HISTORY.replace(",30", ",31"), "job,started_at,duration_s\nbert,2024-04-01,5\n"):
        home.take("csv", write("a.csv", text))
    home.store.write(correction := batch_keys(home.store)[1], content)
    changed, [problem] = rebuild(home.store, home)
    assert (changed, correction in problem, cause in problem) == (0, True, True)
    assert [row["duration_s"] for row in home.rows()][3:] == [31, 5]
    assert rebuild(home.store, new_home())[0] == 5


def test_nodes_are_read_as_names_and_tell_trials_apart(home, write):
    header = "job,host,started_at,duration_s,nodes\n"
    write("pool/a.csv", header + "resnet,pool,2025-03-01T02:00,100,n1\n")
    write("pool/b.csv", header + 'resnet,pool,2025-03-01T02:00,104,"n2, n3"\n')
    counts = write("pool/c.csv", header + "resnet,other,2025-03-01T02:00,108,8\n")
    home.take("csv", counts.parent)
    rows = home.rows("SELECT nodes FROM results ORDER BY duration_s")
    assert [row["nodes"] for row in rows] == ["n1", "n2,n3", None]
