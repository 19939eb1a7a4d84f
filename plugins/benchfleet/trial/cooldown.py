"""Waiting until a job's GPUs are at rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

from benchfleet.clock import Clock
from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Action, Finding
from benchfleet.schema.record import IdleReading
from benchfleet.suite.job import Cooldown
from benchfleet.trial.host.state import RestLog
from benchfleet.trial.node import Preparation
from benchfleet.trial.sensors.gpu import Gpu, GpuLost, Health

_IDLE_READING_S = 0.4
_STEADY_FOR_S = 5.0
POKE_INTERVAL_S = 0.1
_SETTLED_FOR_S = 30.0
_FULL_REST_S = 300.0
_LEAST_POWER_MARGIN_W = 5
_BRIEF_REST_MARGIN_C = 8  # The shipped expectations distrust a start that is 10 °C warmer than idle.
_POWER_LINGERS_S = 5.0  # An H200 draws half as much again as its idle power for seconds after a job.


class CooldownWait:
    """One wait for GPUs to reach their idle state, which is learnt so that a warmer room stalls no trial."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        rules: Cooldown,
        rest: RestLog,
        clock: Clock,
        check_stop: Callable[[], None],
        is_brief: bool = False,
    ) -> None:
        """A brief wait ends once no card is in use or known to be hot."""
        self._is_brief = is_brief
        # A short max_s settles for less proof that a card is at rest, but not for learning its idle state.
        self._settled_for_s = min(_SETTLED_FOR_S, 0.8 * rules.max_s)
        steady_for_s = max(min(_STEADY_FOR_S, self._settled_for_s), _IDLE_READING_S)
        self._cards = [_IdleWatch(gpu, steady_for_s) for gpu in gpus]
        self._rules, self._rest, self._clock, self._check_stop = rules, rest, clock, check_stop
        self._baselines = rest.baselines()
        self._began_s = clock.monotonic_s()
        self._rested_before_s = rest.rested_s()

    def poke(self) -> bool:
        """Reads the GPUs once, and returns whether the wait is over."""
        self._check_stop()
        now_s, rules = self._clock.monotonic_s(), self._rules
        for card in self._cards:
            card.read(now_s)
        waited_s = now_s - self._began_s
        if not all(card.has_enough_readings() for card in self._cards):
            return False
        rested_s = float("inf") if self._rested_before_s is None else self._rested_before_s + waited_s
        if rules.fixed_s is not None:
            return rested_s >= rules.fixed_s
        if rested_s >= rules.min_s and all(map(self._is_ready, self._cards)):
            return True
        return (waited_s if self._had_rested(rules.max_s) else rested_s) >= rules.max_s

    def finish(self, preparation: Preparation) -> None:
        """Adds the wait's outcome and the idle readings to the preparation, and updates the baselines."""
        waited_s = self._clock.monotonic_s() - self._began_s
        preparation.rest_s = None if self._rested_before_s is None else self._rested_before_s + waited_s
        warm = [card for card in self._cards if not self._is_ready(card)]
        idle = {card: reading for card in self._cards if (reading := card.idle())}
        preparation.idle = {card.uuid: idle[card] for card in idle if self._is_cool(card) or card.is_steady()}
        self._rest.learn({card.uuid: new for card in idle if (new := self._new_baseline(card, idle[card]))})
        ended = "; ".join(map(str, self._cards)) or "no GPU to watch"
        timed_out = bool(warm) and self._rules.fixed_s is None
        preparation.record(
            Action(action="cooldown", done=not timed_out, detail=f"Waited {waited_s:.1f} s; {ended}.")
        )
        if timed_out:
            evidence = f"Not at rest after {self._rules.max_s:g} s. {'; '.join(map(str, warm))}."
            remedy = "Raise cooldown.max_s, or check the GPU's cooling and who else uses it."
            preparation.findings.append(
                Finding(code="cooldown_timeout", verdict="suspect", evidence=evidence, remedy=remedy)
            )

    def _had_rested(self, seconds: float) -> bool:
        return self._rested_before_s is None or self._rested_before_s >= seconds

    def _is_ready(self, card: _IdleWatch) -> bool:
        if self._is_brief and (now := card.idle()):
            baseline = self._baselines.get(card.uuid)
            if baseline is None or _excess(now.temp_c, baseline.temp_c) <= _BRIEF_REST_MARGIN_C:
                return True
        return self._is_cool(card)

    def _is_cool(self, card: _IdleWatch) -> bool:
        now, baseline = card.idle(), self._baselines.get(card.uuid)
        if now is not None and baseline is not None and _is_near(now, baseline, self._rules):
            return True
        return (baseline is None or self._had_rested(_FULL_REST_S)) and card.has_settled(self._settled_for_s)

    def _new_baseline(self, card: _IdleWatch, now: IdleReading) -> IdleReading | None:
        """Returns the card's new idle baseline, or None. Only a card seen to finish cooling can raise it.

        A long rest since our last job proves nothing, because someone else may have just used the card.
        """
        if card.has_settled(_SETTLED_FOR_S):
            return now
        baseline = self._baselines.get(card.uuid)
        if baseline is None or not self._is_cool(card) or _excess(now.temp_c, baseline.temp_c) >= 0:
            return None
        lower_power = baseline if _excess(now.power_w, baseline.power_w) > 0 else now
        return IdleReading(temp_c=now.temp_c, power_w=lower_power.power_w)


def idle_without_waiting(
    gpus: Sequence[Gpu], rules: Cooldown, rest: RestLog, clock: Clock
) -> dict[str, IdleReading]:
    """Returns idle readings by GPU UUID for a job with no cooldown, without the cards that are still warm."""
    cards = [_IdleWatch(gpu) for gpu in gpus]
    for _ in range(round(_IDLE_READING_S / POKE_INTERVAL_S) + 2):
        for card in cards:
            card.read(clock.monotonic_s())
        clock.sleep(POKE_INTERVAL_S)
    baselines, rested_s = rest.baselines(), rest.rested_s()

    def is_at_rest(uuid: str, now: IdleReading) -> bool:
        if uuid in baselines:
            return _is_near(now, baselines[uuid], rules)
        return rested_s is None or rested_s >= _POWER_LINGERS_S

    readings = {card.uuid: card.idle() for card in cards}
    return {uuid: now for uuid, now in readings.items() if now and is_at_rest(uuid, now)}


@contextmanager
def answering(gpu: Gpu) -> Iterator[None]:
    """Turns the loss of a GPU, while it is read before a job, into an error that ends the trial."""
    try:
        yield
    except GpuLost as error:
        raise BenchfleetError(f"GPU {gpu.info.index} doesn't answer: {error}") from None


@dataclass(frozen=True)
class _Reading:
    at_s: float
    power_w: float | None
    health: Health


class _IdleWatch:
    """The last few seconds of one GPU's readings while no job runs."""

    def __init__(self, gpu: Gpu, steady_for_s: float = _STEADY_FOR_S) -> None:
        self.gpu, self.uuid, self._steady_for_s = gpu, gpu.info.uuid, steady_for_s
        self._coolest_c = self._cooled_at_s = self._cooling_since_s = 0.0
        self._readings: deque[_Reading] = deque()

    def read(self, now_s: float) -> None:
        with answering(self.gpu):
            self._readings.append(_Reading(now_s, self.gpu.power_w(), self.gpu.health()))
        while len(self._readings) > 1 and self._readings[1].at_s <= now_s - self._steady_for_s:
            self._readings.popleft()
        health = self._readings[-1].health
        temp_c = health.temp_c or 0
        if health.is_in_use or temp_c > self._coolest_c + 1 or len(self._readings) == 1:
            self._coolest_c, self._cooled_at_s, self._cooling_since_s = temp_c, now_s, now_s
        elif temp_c < self._coolest_c:
            self._coolest_c, self._cooled_at_s = temp_c, now_s

    def has_enough_readings(self) -> bool:
        return bool(self._recent(_IDLE_READING_S))

    def has_settled(self, for_s: float) -> bool:
        """Returns whether the card is steady, and its temperature hasn't fallen for `for_s`.

        An air-cooled card can look steady for seconds while it is far above its idle temperature. Each degree
        takes longer than the one before, so a card that cooled for long is watched for longer.
        """
        needed_s = max(for_s, (self._cooled_at_s - self._cooling_since_s) / 3)
        return self.is_steady() and self._readings[-1].at_s - self._cooled_at_s >= needed_s

    def idle(self) -> IdleReading | None:
        """Returns the card's temperature and power, or None unless it has been unused for long enough."""
        recent = self._recent(_IDLE_READING_S)
        if not recent or any(reading.health.is_in_use for reading in recent):
            return None
        powers_w = [reading.power_w for reading in recent if reading.power_w is not None]
        return IdleReading(temp_c=recent[-1].health.temp_c, power_w=median(powers_w) if powers_w else None)

    def is_steady(self) -> bool:
        recent = self._recent(self._steady_for_s)
        temps_c = [reading.health.temp_c or 0 for reading in recent]
        powers_w = [reading.power_w or 0 for reading in recent]
        if not recent or any(reading.health.is_in_use for reading in recent):
            return False
        half = len(recent) // 2
        drift_w = abs(median(powers_w[: half + 1]) - median(powers_w[half:]))
        return max(temps_c) - min(temps_c) <= 1 and drift_w <= max(0.05 * median(powers_w), 2)

    def __str__(self) -> str:
        last = self._readings[-1]
        parts = [f"{last.health.temp_c:.0f} °C"] if last.health.temp_c is not None else []
        parts += [f"{last.power_w:.0f} W"] if last.power_w is not None else []
        parts += [f"used by process {min(last.health.pids)}"] if last.health.pids else []
        return f"GPU {self.gpu.info.index}: {', '.join(parts) or 'no readings'}"

    def _recent(self, seconds: float) -> list[_Reading]:
        """Returns the readings of the last `seconds`, or none if it hasn't been watched for that long."""
        since_s = self._readings[-1].at_s - seconds
        return [r for r in self._readings if r.at_s >= since_s] if self._readings[0].at_s <= since_s else []


def _is_near(now: IdleReading, baseline: IdleReading, rules: Cooldown) -> bool:
    margin_w = max((baseline.power_w or 0) * rules.power_margin_pct / 100, _LEAST_POWER_MARGIN_W)
    is_cold = _excess(now.temp_c, baseline.temp_c) <= rules.temp_margin_c
    return is_cold and _excess(now.power_w, baseline.power_w) <= margin_w


def _excess(reading: float | None, baseline: float | None) -> float:
    return 0 if reading is None or baseline is None else reading - baseline
