"""Whether a job ran under the conditions that its suite asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from benchfleet.schema.finding import Finding
from benchfleet.schema.record import GpuRecord
from benchfleet.suite.conditions import GpuClocks, Tuning
from benchfleet.trial.figures.incidents import make_finding
from benchfleet.trial.host.tuning import wanted_values
from benchfleet.trial.prepare.preparation import Preparation

_CLOCK_STEP_MHZ = 15  # The driver rounds a locked clock to its nearest step.


def unmet_tuning(
    tuning: Tuning, preparation: Preparation, drift: Mapping[str, str], cards: Sequence[GpuRecord]
) -> Iterator[Finding]:
    """`drift` has the settings that read back wrong just before the job or just after it."""
    actions = {action.action: action for action in preparation.actions}
    for name, value in wanted_values(tuning).items():
        if name not in actions or not actions[name].done:
            yield make_finding(
                "host_not_tuned", f"{name}: {actions[name].detail if name in actions else 'Not set.'}"
            )
        elif name in drift:
            yield make_finding("tuning_lost", f"{name} was set to {value}, and the job met {drift[name]}.")
        elif name == "gpu_clocks" and tuning.gpu_clocks_mhz:
            for card in cards:
                if name not in card.start_settings and not ran_at(card, tuning.gpu_clocks_mhz):
                    seen = ",".join(
                        f"{mhz or 0:g}" for mhz in (card.memory_clock_max_mhz, card.clock_max_mhz)
                    )
                    evidence = f"GPU {card.index} had its clocks locked at {value}, and peaked at {seen}."
                    yield make_finding("tuning_lost", evidence)


def note_locked_clocks(tuning: Tuning, cards: Sequence[GpuRecord]) -> None:
    """A lock can't be read back, so a card counts as set to the clocks only if it was seen to run at them."""
    if clocks := tuning.gpu_clocks_mhz:
        for card in cards:
            if ran_at(card, clocks):
                card.start_settings.setdefault("gpu_clocks", wanted_values(tuning)["gpu_clocks"])


def ran_at(card: GpuRecord, clocks: GpuClocks) -> bool:
    pairs = ((card.memory_clock_max_mhz, clocks.memory), (card.clock_max_mhz, clocks.graphics))
    return all(peak is not None and abs(peak - wanted) <= _CLOCK_STEP_MHZ for peak, wanted in pairs)
