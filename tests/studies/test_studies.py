import pytest

from benchfleet.settings import SHIPPED
from benchfleet.suite.job import Tuning
from benchfleet.suite.placeholders import fill_command
from benchfleet.suite.variables import BatchRule
from tests.studies.studies import STUDIES, cases, suite

each_study = pytest.mark.parametrize("name", STUDIES)


def with_each_choice(name, **fixed):
    for variable, declared in suite(name).variables.items():
        for choice in declared.choices or ():
            yield from cases(name, **{variable: choice} | fixed)


def with_all_choices(name, **fixed):
    lists = {
        n: v.choices for n, v in suite(name).variables.items() if v.choices and isinstance(v.default, list)
    }
    return cases(name, **lists | fixed)


@each_study
def test_each_choice_plans_and_some_choice_reaches_each_job(name):
    planned = [*with_each_choice(name), *with_all_choices(name, program="original")]
    planned += cases(name, data="generated") if name == "mlperf-ssd" else []
    assert {case.job.name for case in planned} == {job.name for job in suite(name).jobs}


@each_study
def test_it_is_unscheduled_and_built_in_by_default(name):
    assert suite(name).schedule is None
    assert {case.job.name.partition("-")[0] for case in cases(name)} == {"builtin"}
    assert "$schema=../suite.schema.json" in (SHIPPED / f"include/suites/{name}.yaml").read_text()


@each_study
def test_no_case_is_shared_between_the_built_in_small_and_original_forms(name):
    forms = [with_all_choices(name, **form) for form in ({}, {"size": "small"}, {"program": "original"})]
    ids = [case.id for form in forms for case in form]
    assert len(set(ids)) == len(ids)
    assert {case.settings.model for case in forms[0]} == {case.settings.model for case in forms[2]}


@each_study
def test_the_small_form_needs_no_gpu_resource_tuning_or_rest(name):
    small = cases(name, size="small")
    assert len(small) <= 2
    for case in small:
        assert (case.settings.gpus, case.resources, case.job.container) == (0, [], None)
        assert case.suite.tuning == Tuning()
        assert case.suite.cooldown.min_s == case.settings.sampling.margin_before_s == 0


@each_study
@pytest.mark.parametrize("size", ["full", "small"])
def test_the_workloads_accept_every_built_in_case_as_it_is_labelled(name, size, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SHIPPED / "include/workloads")
    from trainer import flags

    folders = {"lambda": {"data_dir": str(tmp_path)}, "mlperf-ssd": {"data": str(tmp_path)}}.get(name, {})
    for case in with_all_choices(name, size=size, **folders):
        settings, on_host = case.settings, {"trial_dir": tmp_path, "repetition": 1, "gpu_count": 2}
        values = case.preview_values | on_host | case.values
        values |= {"batch_size": 8} if isinstance(settings.batch_size, BatchRule) else {}
        options = flags.parse(fill_command(case.job.command, values)[2:])
        assert options.framework == settings.framework.lower()
        assert (options.mode, options.precision) == (settings.mode, settings.precision)
        assert options.gpus == (2 if settings.gpus is None else settings.gpus)
        assert options.target_accuracy == settings.target_accuracy
        if settings.global_batch_size:
            assert options.global_batch_size == settings.global_batch_size
        else:
            assert options.batch_size == int(fill_command(["{batch_size}"], values)[0])
