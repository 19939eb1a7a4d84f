"""The reference page of the warehouse's views and tables."""

import tempfile
from pathlib import Path

import sqlalchemy as sa

from benchfleet.settings import Settings
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.migrate import open_warehouse

HEADING = "# Every view and column"
PUBLIC = {
    "results": "One row per trial. A metric that was not measured is NULL, and `unmeasured` says why.",
    "trusted_results": "The rows of `results` that are `trusted` and not set aside.",
    "case_summary": "One row per case, host and [night](methods.md#nights-and-usable-trials).",
    "findings": "One row per finding of a trial.",
    "unmeasured": "One row per trial and metric that is NULL.",
    "metrics": "One row per trial and [metric of its job's own](metrics.md).",
    "campaigns": "One row per run of a suite. Imports have none.",
    "changes": "One row per change, as of the last analysis. A fleet's has a row for each host.",
    "sick_hosts": "One row per host, set of GPUs, case and metric that was sick at the last analysis.",
    "exclusions": "One row per campaign or trial that `benchfleet exclude` has set aside.",
    "annotations": "One row per remark of `benchfleet annotate`.",
    "phases": "One row per phase of a trial.",
    "epochs": "One row per epoch of a trial.",
    "trial_gpus": "One row per GPU of a trial.",
    "trial_nodes": "One row per node of a trial that ran on a pool or a set of hosts.",
    "preparation": "What was and wasn't done to the host before a trial.",
    "stops": "Why a case that repeats until precise stopped.",
    "experiments": "One row per [A/B](ab.md), rerun of a night, or [bisection](bisect.md), with its answer.",
    "ab_results": "One row per case of an A/B or a rerun.",
    "bisect_results": "One row per commit of a bisection, the likeliest first.",
    "wrapper_overhead": "Each wrapped case against itself without a wrapper, on one host in one campaign.",
    "scaling_efficiency": "Each size of a case against its smallest, on one host in one campaign.",
    "mlperf_scores": "One row per case, host and campaign with a target, scored by MLPerf's rule.",
}
BEHIND_VIEWS = {
    "results": "trials",
    "case_summary": "case_statistics",
    "findings": "trial_findings",
    "unmeasured": "null_reasons",
    "metrics": "trial_metrics",
}
COMPUTED_IN_VIEWS = {
    "wrapper_overhead": {
        "trusted_trials": "With the wrapper.",
        "plain_trusted_trials": "Without it.",
        "duration_median_s": "With the wrapper.",
        "plain_duration_median_s": "Without it.",
        "duration_overhead_pct": "From one median to the other.",
        "gpu_energy_overhead_pct": "The same for GPU energy.",
    },
    "scaling_efficiency": {
        "started_at": "Of the first trial.",
        "trusted_trials": "Of this size.",
        "throughput_median": "Of those trials.",
        "throughput_per_gpu": "That over `gpu_count`, which counts the GPUs of all nodes.",
        "base_case_id": "The size with the fewest GPUs, then nodes, that has a throughput.",
        "base_gpu_count": "Its GPUs.",
        "speedup": "The throughput over the base's.",
        "efficiency_pct": "The throughput per GPU as a share of the base's. Per node for a job without GPUs.",
    },
    "mlperf_scores": {
        "started_at": "Of the first run.",
        "runs": "Its trials that were not cancelled, crashes included.",
        "converged_runs": "Those that reached it and are not `rejected`.",
        "suspect_runs": "Those with the verdict `suspect`.",
        "scaling_factor": "As in `results`, or 1.",
        "score_s": "The mean time to the target without the fastest and slowest run, scaled.",
        "energy_j": "The mean `system_energy_j` of the same runs, scaled.",
        "gpu_energy_j": "The mean `gpu_energy_to_target_j` of the same runs, scaled.",
        "void_reason": "Why there is no score, or NULL.",
    },
}


def reference() -> str:
    with tempfile.TemporaryDirectory() as folder:
        inspector = sa.inspect(open_warehouse(Settings(Path(folder), Path(folder))).engine)
        names = {*inspector.get_view_names(), *schema.metadata.tables} - {
            *BEHIND_VIEWS.values(),
            "decisions",
            "first_conditions",
            "job_versions",
            "renamed_jobs",
        }
        assert names == set(PUBLIC), f"PUBLIC must describe exactly these: {sorted(names)}"
        columns = {name: [column["name"] for column in inspector.get_columns(name)] for name in PUBLIC}
    return "\n\n".join([HEADING, *(_section(name, columns[name]) for name in PUBLIC)]) + "\n"


def _section(name: str, columns: list[str]) -> str:
    title = f"## `{name}`\n\n{PUBLIC[name]}"
    if name == "trusted_results":
        return title
    table = schema.metadata.tables.get(BEHIND_VIEWS.get(name, name))
    own = COMPUTED_IN_VIEWS[name] if table is None else {column.name: column.doc for column in table.columns}
    shared = [column for column in columns if not own.get(column)]
    assert all(column in schema.trials.c for column in shared), f"{name} has a column without a description"
    rows = [f"| {', '.join(f'`{column}`' for column in shared)} | As in `results`. |"] if shared else []
    rows += [f"| `{column}` | {own[column]} |" for column in columns if column not in shared]
    return "\n".join([title, "", "| Column | Meaning |", "|---|---|", *rows])
