"""The shipped suites that follow no study."""

import json
from datetime import UTC, datetime

import pytest

from benchfleet.cli.running import print_summary
from benchfleet.cli.terminal import Format
from benchfleet.results.migrate import open_warehouse
from benchfleet.results.vetting import read_references
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.warehouse.load import load
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import fill_command
from tests.studies.studies import suite

FLEET = Fleet(hosts={"pool": {"slurm": {}}})


def plan(name, host="pool", **variables):
    request = CampaignRequest(variables=variables, hosts=[host])
    return Campaign.plan(suite(name), SHIPPED, FLEET, request, "", datetime.now(UTC), "test")


def options_of(case):
    from trainer import flags

    command = fill_command(case.job.command, case.preview_values)
    return flags.parse(command[command.index("{workloads}/train.py") + 1 :])


@pytest.mark.parametrize("name", ["resnet50", "llm", "scaling"])
def test_each_case_s_first_trial_is_a_warm_up(name):
    campaign = plan(name, "local")
    marks = [trial.set_aside for trial in campaign.trials("local")]
    assert marks == ["warmup"] * len(campaign.cases) + [None] * 3 * len(campaign.cases)


def test_a_slow_warm_up_is_not_in_the_medians_that_run_prints(tmp_path, capsys):
    campaign = plan("resnet50", "local", precisions=["bf16"])
    trials = [
        trial.unmeasured("succeeded", None).model_copy(
            update={"verdict": "trusted", "duration_s": duration_s}
        )
        for trial, duration_s in zip(campaign.trials("local"), [36.0, 14.0, 15.0, 14.5], strict=True)
    ]
    load(warehouse := open_warehouse(Settings(tmp_path, SHIPPED / "include")), trials)
    print_summary(warehouse, campaign.id, Format.JSON)
    [row] = json.loads(capsys.readouterr().out)
    assert (row["trials"], row["duration_s"]) == (3, 14.5)


def test_the_shipped_references_are_of_the_case_and_the_metrics_of_health():
    [case] = plan("health").cases
    parameters = case.parameters
    measured = [own for reference in read_references(SHIPPED / "include") for own in reference.cases]
    assert measured
    for own in measured:
        assert (own.job, own.parameters) == (case.job.name, parameters)
        assert own.metrics.keys() <= suite("health").metrics.keys()


@pytest.mark.parametrize(("gpu_count", "compiled"), [(0, False), (1, True), (8, True)])
def test_every_preset_runs_as_it_is_labelled(gpu_count, compiled):
    from trainer.presets import PRESETS

    cases = plan("llm", models=list(PRESETS), gpu_count=gpu_count, compile=compiled).cases
    built_in = [case for case in cases if case.job.name == "builtin"]
    assert len(built_in) == len(PRESETS)
    for case in built_in:
        options, labels = options_of(case), case.settings
        assert (options.model, options.precision) == (labels.model, labels.precision)
        assert (options.gpus, options.compile) == (labels.gpus, compiled)
        assert options.batch_size == labels.batch_size == options.spec.batch_size


@pytest.mark.parametrize("model", ["llm-1b", "resnet50"])
@pytest.mark.parametrize("gpu_count", [0, 8])
def test_scaling_starts_a_process_for_each_gpu_and_keeps_each_one_s_batch(monkeypatch, model, gpu_count):
    cases = plan("scaling", node_counts=[1, 2, 4], gpu_count=gpu_count, model=model).cases
    assert [case.settings.nodes for case in cases] == [1, 2, 4]
    batches = []
    for case in cases:
        command = fill_command(case.job.command, case.preview_values)
        started = int(command[command.index("--nproc-per-node") + 1])
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(started))
        monkeypatch.setenv("WORLD_SIZE", str(started * case.settings.nodes))
        batches.append(options_of(case).global_batch_size)
    assert batches == [batches[0], 2 * batches[0], 4 * batches[0]]
