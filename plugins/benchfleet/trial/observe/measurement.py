"""From a trial that is ready to its measurement."""

from dataclasses import asdict
from pathlib import Path

from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import PROBE_FILE
from benchfleet.suite.base import canonical_json, digest
from benchfleet.trial.figures.incidents import make_finding
from benchfleet.trial.host.record import host_record
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.observe.conditions import note_locked_clocks, unmet_tuning
from benchfleet.trial.observe.kept_files import keep_files
from benchfleet.trial.observe.recording import build_record, save_and_derive
from benchfleet.trial.observe.run import fresh_trial_dir, run_hooks, run_job
from benchfleet.trial.prepare.provision import admit
from benchfleet.trial.probe.ranks import ended_in_inspection


def described(launcher: Launcher) -> Measurement:
    """The trial, its host and its environment, with nothing measured yet."""
    node, trial, preparation = launcher.node, launcher.trial, launcher.preparation
    system, provided, settings = node.system, preparation.provided, trial.case.settings
    assert provided is not None
    cards = [gpu.info for gpu in launcher.selection.gpus]
    gpu_count = None if system.problem and settings.gpus is None else len(launcher.selection.ids)
    measurement = trial.part("cancelled", None)
    batch_size = preparation.batch_size or measurement.batch_size
    if batch_size is None and settings.global_batch_size:
        gpu_counts = node.peers.meet("counted its GPUs", gpu_count)
        if None not in gpu_counts:
            batch_size = settings.global_batch_size // sum(max(count, 1) for count in gpu_counts)
    fields = host_record(node.settings.host_root) | {
        "started_at": node.clock.now(),
        "batch_size": batch_size,
        "gpu_count": gpu_count,
        "gpu_name": ", ".join(dict.fromkeys(filter(None, (card.name for card in cards)))) or None,
        "gpu_uuids": ",".join(card.uuid for card in cards) or None,
        "driver_version": system.driver_version,
        "cuda_version": system.cuda_version,
        "image_digest": provided.image_digest,
        "commits": canonical_json(provided.commits) if provided.commits else None,
        "packages_sha256": digest(provided.packages, 64) if provided.packages else None,
        "airflow_path": trial.airflow_path,
        "preparation": preparation.actions,
        "findings": [*measurement.findings, *preparation.findings],
        "environment": {
            "command": list(map(launcher.secrets.mask_text, launcher.command())),
            "env_names": sorted(launcher.job.env),
            "packages": provided.packages,
            "host_gpus": [asdict(gpu.info) for gpu in system.gpus],
            "cpu_settings": node.tuner.cpu_settings(),
            "sampling": settings.sampling.model_dump(),
        },
    }
    return measurement.model_copy(update=fields | trial.in_a_pod())


def observe(launcher: Launcher, described: Measurement, folder: Path) -> Measurement:
    node, trial, mask = launcher.node, launcher.trial, launcher.env_values.mask_text
    tuning, gpu_uuids = trial.case.suite.tuning, [gpu.info.uuid for gpu in launcher.selection.gpus]
    fresh_trial_dir(launcher)
    try:
        run_hooks(launcher, "before", folder, described.findings)
        drift = node.tuner.drift(tuning, gpu_uuids)
        run = run_job(launcher, folder, admit(node, trial))
        drift |= node.tuner.drift(tuning, gpu_uuids)
        problems = keep_files(launcher, folder)
        try:
            launcher.probe.collect(folder)
        except OSError as error:
            problems.append(f"the probe's files: {error.strerror}")
    except BenchfleetError as error:
        node.peers.fail("cancelled" if isinstance(error, TrialNotRun) else "failed")  # `after` can take long.
        raise type(error)(mask(str(error))) from None
    finally:
        node.free_reserve()
        try:
            run_hooks(launcher, "after", folder, described.findings)
        except BenchfleetError as error:
            described.findings.append(make_finding("after_failed", mask(str(error))))
    status, reason = run.ending.status(run.output)
    if status != "succeeded" and not run.ending.interruption and ended_in_inspection(folder / PROBE_FILE):
        described.findings.append(
            make_finding("inspection_failed", mask(f"After its last measured step: {reason}"))
        )
        status, reason = "succeeded", None
    if status == "succeeded" and (lost := next((watch for watch in run.sampler.watches if watch.lost), None)):
        status, reason = "failed", f"GPU {lost.gpu.info.index} was lost: {lost.lost}."
    described.status, described.status_reason = node.peers.outcome(status, reason and mask(reason))
    if node.system.problem and trial.case.settings.gpus is None:
        described.findings.append(make_finding("gpu_unreadable", node.system.problem))
    if problems:
        described.findings.append(make_finding("files_not_kept", mask(f"{'; '.join(problems[:10])}.")))
    no_gpu = "The job has no GPU." if node.system.gpus else "This host has no GPU."
    record = build_record(run, described, launcher.preparation, node.rest.baselines(), trial.entry)
    record.described.findings += unmet_tuning(tuning, launcher.preparation, drift, record.gpus)
    note_locked_clocks(tuning, record.gpus)
    record.why_no_gpu = node.system.problem or no_gpu
    record.is_in_a_pod = trial.pod_image_id is not None
    record.asked_for_gpus = trial.case.settings.gpus is not None
    record.throughput_unit = launcher.job.parser.throughput_unit
    record.probe = launcher.probe.options
    return save_and_derive(record, folder, run.listener.progress)
