"""The reference page of the warehouse's views and tables."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from benchfleet.results.migrate import open_warehouse
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.warehouse import schema

_INTERNAL_TABLES = {"decisions", "first_conditions", "renamed_jobs"}
_TABLES_BEHIND_VIEWS = {
    "results": "trials",
    "case_summary": "case_statistics",
    "findings": "trial_findings",
    "unmeasured": "null_reasons",
    "metrics": "trial_metrics",
}
# SQL has no place for the description of a column that a view computes.
_COMPUTED_COLUMNS = {
    "wrapper_overhead": {
        "trusted_trials": "Trusted trials with the wrapper.",
        "plain_trusted_trials": "Trusted trials without the wrapper.",
        "duration_median_s": "The median duration with the wrapper.",
        "plain_duration_median_s": "The median duration without the wrapper.",
        "duration_overhead_pct": "How much longer the median duration is with the wrapper.",
        "gpu_energy_overhead_pct": "How much higher the median GPU energy is with the wrapper.",
    },
    "scaling_efficiency": {
        "started_at": "When the first trial started.",
        "trusted_trials": "Trusted trials of this size.",
        "throughput_median": "Their median throughput.",
        "throughput_per_gpu": "The median throughput over `gpu_count`, which counts the GPUs of all nodes.",
        "base_case_id": "The size with the fewest GPUs, then nodes, that has a throughput.",
        "base_gpu_count": "The GPUs of that base size.",
        "speedup": "The throughput over the base's.",
        "efficiency_pct": "The throughput per GPU as a share of the base's. Per node for a job without GPUs.",
    },
    "mlperf_scores": {
        "started_at": "When the first run started.",
        "runs": "Its trials that were not cancelled, crashes included.",
        "converged_runs": "Runs whose time to the target counts. A `suspect` one may reach it and not count.",
        "suspect_runs": "Runs with the verdict `suspect`.",
        "scaling_factor": "As in `results`, or 1.",
        "score_s": "The mean time to the target without the fastest and slowest run, scaled.",
        "energy_j": "The mean `system_energy_j` of the same runs, scaled.",
        "gpu_energy_j": "The mean `gpu_energy_to_target_j` of the same runs, scaled.",
        "void_reason": "Why there is no score, or NULL.",
    },
}


def warehouse_reference() -> Iterator[str]:
    """Yields a section for each view and table that `warehouse.md` lists, with its columns from the code."""
    guide = (SHIPPED / "docs/warehouse.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", guide, re.MULTILINE))
    with tempfile.TemporaryDirectory() as folder:
        inspector = sa.inspect(open_warehouse(Settings(Path(folder), Path(folder))).engine)
        public = {*inspector.get_view_names(), *schema.metadata.tables}
        public -= {*_TABLES_BEHIND_VIEWS.values(), *_INTERNAL_TABLES}
        if unmatched := public ^ listed.keys():
            raise ValueError(
                f"warehouse.md and the schema disagree on whether these exist: {sorted(unmatched)}"
            )
        yield "# Every view and column"
        for name, row in listed.items():
            yield from (f"## `{name}`", f"One row for each: {row}.")
            if name != "trusted_results":
                yield _column_table(name, [column["name"] for column in inspector.get_columns(name)])


def _column_table(name: str, columns: list[str]) -> str:
    table = schema.metadata.tables.get(_TABLES_BEHIND_VIEWS.get(name, name))
    meanings = (
        _COMPUTED_COLUMNS[name] if table is None else {one.name: one.doc or "" for one in table.columns}
    )
    as_in_results = [column for column in columns if not meanings.get(column)]
    for column in as_in_results:
        if column not in schema.trials.c or not schema.trials.c[column].doc:
            raise ValueError(f"{name}.{column} has no description")
    rows = [f"| `{'`, `'.join(as_in_results)}` | As in `results`. |"] if as_in_results else []
    rows += [f"| `{one}` | {' '.join(meanings[one].split())} |" for one in columns if meanings.get(one)]
    return "\n".join(["| Column | Meaning |", "|---|---|", *rows])
