"""`benchfleet measure`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import uuid4

import typer

from benchfleet.cli.terminal import Format, on_interrupt, print_rows, say
from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.metrics import STEP_METRICS
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.settings import Settings

_SHOWN = ("status", "verdict", "duration_s", "throughput", "throughput_unit", "gpu_energy_j", "cpu_energy_j")
_PROBED = (
    *STEP_METRICS,
    "mfu_pct",
    "gpu_energy_per_step_j",
    "gpu_energy_per_token_j",
    "loss",
    "memory_peak_bytes",
    "memory_growth_bytes_per_step",
)


def measure(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The command to run, and its arguments.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for measurement.json and the raw files.")
    ],
    parser: Annotated[str, typer.Option(help="How to read the command's output.")] = "jsonl",
    pattern: Annotated[str | None, typer.Option(help="For --parser regex: named groups to report.")] = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            help="The GPUs: indexes or UUIDs joined by commas, `all` or `none`. 0 is a card, not a count."
        ),
    ] = None,
    timeout_s: Annotated[float | None, typer.Option(help="Stop the command after this long.")] = None,
    probe: Annotated[bool, typer.Option("--probe", help="Time the steps of PyTorch, JAX or Keras.")] = False,
    mode: Annotated[
        Literal["train", "inference"] | None,
        typer.Option(help="With `inference`, probe calls of the model in place of updates of its weights."),
    ] = None,
    stop_after_steps: Annotated[
        int | None, typer.Option(help="Probe, and stop after this many steps.")
    ] = None,
    stop_within_pct: Annotated[
        float | None, typer.Option(help="Probe, and stop once the step time is known this well.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=NUMBER", help="Probe, and tell it a figure, such as flops_per_step."),
    ] = None,
    apply: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Probe, and apply speed-ups: {', '.join(SPEEDUPS)}."),
    ] = None,
) -> None:
    """One measured run, without Airflow. It changes no setting of the host."""
    from benchfleet.campaign.specs import SingleRun
    from benchfleet.ingest.batch import Batch
    from benchfleet.ingest.pipeline import Ingest
    from benchfleet.quality.rules import read_rules
    from benchfleet.schema.metrics import own_metric
    from benchfleet.schema.raw_format import MEASUREMENT_FILE
    from benchfleet.suite.job import speedups_in

    settings = Settings.from_env()
    if (out / MEASUREMENT_FILE).exists() or out.is_file():
        raise BadInput(f"--out: {out} would be overwritten; choose another folder, or remove it")
    if shutil.which(command[0]) is None:
        raise BadInput(f"{command[0]}: no such command, or it isn't executable")
    read_rules(settings.include)
    stops = {"stop_after_steps": stop_after_steps, "stop_within_pct": stop_within_pct}
    probe = probe or mode == "inference"
    options: dict[str, Any] = dict(map(_stated, state or [])) | {
        name: n for name, n in stops.items() if n is not None
    }
    options = {**options, "apply": apply} if apply else options
    single_run = SingleRun(
        settings,
        out.absolute(),
        command,
        {"name": parser, "pattern": pattern},
        gpus,
        timeout_s,
        options or probe,
        mode,
    )
    single_run.node.echo = _echo
    with on_interrupt(single_run.interrupt):
        measurement = single_run.run(uuid4().hex)
        Ingest(settings).validate(Batch([measurement], just_measured=True))
        single_run.save(measurement)
    shown = {name: getattr(measurement, name) for name in _SHOWN}
    own_metrics = [own_metric(name).name for name in measurement.metrics]
    print_rows([*shown, *own_metrics], [[*shown.values(), *measurement.metrics.values()]], Format.TABLE)
    if options or probe:
        rows = [[name, getattr(measurement, name), measurement.unmeasured.get(name)] for name in _PROBED]
        print()
        print_rows(("figure", "value", "why_null"), rows, Format.TABLE)
    is_explained = any(finding.code == "no_throughput" for finding in measurement.findings)
    if measurement.status == "succeeded" and measurement.throughput is None and not is_explained:
        say(f"throughput is NULL: {measurement.unmeasured['throughput']}")
    for finding in measurement.findings:
        say(f"{finding.code} ({finding.verdict}): {finding.evidence} {finding.remedy}")
    _advise(measurement, speedups_in(apply), out)
    if measurement.verdict == "rejected":
        raise typer.Exit(130 if single_run.node.stop_reason else 1)


def _advise(measurement: Measurement, asked: Sequence[str], out: Path) -> None:
    """Says what became of each speed-up that was asked for, and last the largest part of a step."""
    for speedup in measurement.speedups:
        if speedup.state == "applied":
            risk = f" {speedup.reason}" if speedup.reason else ""
            say("\n    ".join([f"{speedup.name} was applied.{risk} To keep it:", *speedup.lines]))
        elif speedup.name in asked:
            say(f"{speedup.name} is {speedup.state.replace('_', ' ')}: {speedup.reason}")
    for part in measurement.step_parts[:1]:
        advice = f" Try: {part.advice}." if part.advice else ""
        why = shlex.join(["benchfleet", "why", str(out)])
        say(f"The largest part of a step ({part.share_pct:.0f}%): {part.name}.{advice} For all: {why}")


def _stated(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        return name, float(number)
    except ValueError:
        raise BadInput(f"--state: {text!r} is not NAME=NUMBER") from None


def _echo(text: str) -> None:
    sys.stderr.write(text)
