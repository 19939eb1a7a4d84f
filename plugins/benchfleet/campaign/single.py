"""One command, measured on its own into a folder, by the code that measures a campaign's trials."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchfleet.atomic import write_atomically
from benchfleet.backends.driver import seal_folder
from benchfleet.campaign.specs import spec_of
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, encode
from benchfleet.settings import Settings
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.files import validate_block
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import escape
from benchfleet.trial import steps
from benchfleet.trial.host.state import Outbox
from benchfleet.trial.node import Node
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.sensors.selection import select_gpus


class SingleRun:
    """One command that `benchfleet measure` runs.

    The trial is written under benchfleet's home first, so that a full `out` can't lose it.
    """

    def __init__(
        self,
        settings: Settings,
        out: Path,
        command: Sequence[str],
        parser: Mapping[str, Any],
        gpus: str | None,
        timeout_s: float | None,
        probe: bool | dict[str, float] = False,
        mode: str | None = None,
    ) -> None:
        self.node, self._out = Node(settings), out
        self.node.outbox = Outbox(settings.home / "measured")  # Not where campaigns collect from.
        job: dict[str, Any] = {"name": Path(command[0]).name, "command": list(map(escape, command))}
        job |= {"parser": dict(parser), "gpus": self._indexes(gpus), "timeout_s": timeout_s}
        job |= {"probe": probe, "mode": mode}
        self._config = validate_block({"suite": "measure", "job": job}, TrialConfig)
        make_parser(self._config.job.parser)

    def interrupt(self) -> None:
        """Asks the running job to stop. It is safe in a signal handler."""
        self.node.stop_reason = "Interrupted."

    def run(self, key: str) -> Measurement:
        """Runs the command, and returns its measurement. `key` makes the trial's id unique."""
        node, now = self.node, self.node.clock.now()
        trial = self._config.trial(Path.cwd() / "command-line", Fleet(), key, now, "manual")
        self._out.mkdir(parents=True, exist_ok=True)
        if not os.access(self._out, os.W_OK):
            raise BadInput(f"--out: {self._out} can't be written; choose another folder")
        measurement = steps.measure(node, spec_of(trial, node.settings, now))
        folder = node.outbox.folder / trial.id
        return seal_folder(folder) if (folder / MEASUREMENT_FILE).exists() else measurement

    def save(self, measurement: Measurement) -> None:
        """Moves the trial's files to `out`. If that fails, they stay under benchfleet's home."""
        folder = self.node.outbox.folder / measurement.trial_id
        measurement.raw_uri = self._out.as_uri()
        try:
            for name in measurement.files:
                (self._out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, self._out / name)
            write_atomically(self._out / MEASUREMENT_FILE, encode(measurement))
        except OSError as error:
            measurement.raw_uri = folder.as_uri()
            write_atomically(folder / MEASUREMENT_FILE, encode(measurement))
            raise BenchfleetError(
                f"--out: {self._out}: {error.strerror}. The whole trial is in {folder}"
            ) from None
        shutil.rmtree(folder, ignore_errors=True)

    def _indexes(self, gpus: str | None) -> list[int] | None:
        if gpus in (None, "all"):
            return None
        names = [] if gpus == "none" else [name.strip() for name in str(gpus).split(",") if name.strip()]
        try:
            return [gpu.info.index for gpu in select_gpus(self.node.system, names, None, self.node.env).gpus]
        except BenchfleetError as error:
            raise BadInput(
                f"--gpus: {error}. It names cards, so 0 is the first. For no GPU, which a suite writes as "
                "`gpus: 0`, give --gpus none"
            ) from None
