"""The commands, and their exit codes: 0 success, 1 the job or the check failed, 2 bad input."""

import os
import signal
import sys
from typing import Annotated

import typer

from benchfleet.cli import analyse, decisions, host, measure, plan, run, tune, warehouse
from benchfleet.cli.terminal import say
from benchfleet.errors import BadInput, BenchfleetError

app = typer.Typer(
    help="Benchmarks ML training on a fleet of GPU hosts, with Apache Airflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"benchfleet {version('benchfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Prints the version.")
    ] = False,
) -> None:
    pass


app.command()(plan.init)
app.command()(run.run)
app.command()(host.up)
app.command()(plan.plan)
app.command(context_settings={"allow_interspersed_args": False})(measure.measure)
app.command("import")(warehouse.import_results)
app.command()(warehouse.sql)
app.command()(analyse.compare)
app.command()(run.ab)
app.command()(run.bisect)
app.command()(tune.tune)
app.command()(analyse.why)
app.command()(analyse.changes)
app.command()(decisions.accept)
app.command()(decisions.exclude)
app.command()(decisions.annotate)
app.command()(analyse.sick_hosts)
app.command()(analyse.vet)
app.command()(analyse.report)
app.command()(warehouse.sample)
app.command()(host.doctor)
app.command()(host.restore)
app.command()(warehouse.migrate)
app.command()(warehouse.rebuild)


def main() -> None:
    """Runs the command line, and turns benchfleet's errors into a message and an exit code."""
    sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # type: ignore[union-attr]
    # A closed terminal and `kill` get the same clean-up as Ctrl-C. Under nohup, hang-ups stay ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        app()
    except BrokenPipeError:
        os._exit(0)
    except (BenchfleetError, OSError) as error:
        say(f"benchfleet: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
