"""`benchfleet vet`: the reference files, the figures that are judged, and the faults that GPUs report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import Field, model_validator

from benchfleet.errors import BadInput
from benchfleet.results.messages import Gate, machine_name
from benchfleet.results.rows import Rows
from benchfleet.results.selection import Selection
from benchfleet.schema.metrics import METRICS, PER_STEP_METRICS, Metric, metric_named
from benchfleet.settings import SHIPPED
from benchfleet.stats.trials import as_text, fact_column, json_object, why_not_judged, with_default_metrics
from benchfleet.stats.vet import Standard, Vetted, vet
from benchfleet.store.warehouse.query import gpu_faults, rows_of_metric
from benchfleet.suite.base import Config, Scalar, case_name
from benchfleet.suite.files import read_block

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_COLUMNS = [field.name for field in fields(Vetted) if field.name != "night"]


class ReferenceCase(Config):
    """The figures that a sound card achieves in one case."""

    job: str
    parameters: dict[str, Scalar] = {}
    """All of `results.parameters`, but `gpu`, `gpu_count` and the timeout variables."""
    gpu_count: Annotated[int, Field(ge=1)] = 1
    throughput: Positive | None = None
    unit: str | None = None
    """Of `throughput`."""
    metrics: dict[str, Positive] = {}
    """Other figures, by name. That of one card, `NAME_gpuN`, is held to `NAME` at any `gpu_count`."""
    tolerance_pct: Annotated[float, Field(gt=0, lt=100)] = 10
    """How much worse a sound card may be."""

    @model_validator(mode="after")
    def _has_figures(self) -> Self:
        if (self.throughput is None) != (self.unit is None) or not (self.throughput or self.metrics):
            raise ValueError("give `throughput` with its `unit`, or `metrics`, or both")
        return self


class Reference(Config):
    """A file in `include/references/`: what a sound card of one model achieves in one suite."""

    gpu_name: str
    """As in `results`."""
    suite: str = "health"
    measured: str
    """When, on how many cards, and with which driver and software."""
    cases: list[ReferenceCase]


def read_references(include: Path) -> list[Reference]:
    """Returns the shipped references and the project's, which replace those for the same model and suite."""
    references: dict[tuple[str, str], Reference] = {}
    for folder in (SHIPPED / "include/references", include / "references"):
        paths: dict[tuple[str, str], Path] = {}
        for path in sorted(path for path in folder.glob("[!.]*") if path.suffix in (".yaml", ".yml")):
            reference = read_block(path, Reference)
            key = reference.gpu_name, reference.suite
            if paths.setdefault(key, path) != path:
                raise BadInput(f"{path} and {paths[key]} are both for {key[1]} on {key[0]}; remove one")
            references[key] = reference
    return list(references.values())


def _reference_standard(references: Sequence[Reference], night: Any, metric: Metric) -> Standard | None:
    """Returns the reference for a card's night, if there is one.

    A card that was asked to run at another power or clock has none.
    """
    if not json_object(night.tuning).keys().isdisjoint(("gpu_power_limit_w", "gpu_clocks_mhz")):
        return None
    for reference in references:
        is_alike = (reference.gpu_name, reference.suite) == (night.gpu_name, night.suite)
        for case in reference.cases if is_alike else ():
            value = case.metrics.get(metric.name)
            if metric.name == "throughput":
                value = case.throughput if case.unit == night.unit else None
            is_same = (case.job, case.parameters) == (night.job, json_object(night.shared_parameters))
            if value and is_same and (night.is_of_one_card or case.gpu_count == night.cards):
                return Standard("reference", value, 1 + metric.worse_sign * case.tolerance_pct / 100)
    return None


@dataclass(frozen=True)
class Fault:
    """A fault that a GPU reported of itself, such as an ECC error or a narrow PCIe link."""

    uuid: str
    words: str
    is_of_memory: bool
    """Such a card can compute wrong results, so it fails the gate."""


@dataclass(frozen=True)
class Vetting:
    """The answer of `vet`: each judged figure, with the faults that its GPUs reported that night."""

    judged: list[tuple[Vetted, list[Fault]]]

    def rows(self) -> Rows:
        """Returns the rows that the command prints."""
        values = [
            [
                *(getattr(row, name) for name in _COLUMNS),
                "; ".join(_named(row, fault) for fault in faults) or None,
            ]
            for row, faults in self.judged
        ]
        return Rows([*_COLUMNS, "faults"], values)

    def faults_in_words(self, only_of_memory: bool = False) -> list[str]:
        """Returns a line for each distinct fault."""
        lines = (
            f"{_machine(row)} ({fault.uuid}): {fault.words}"
            for row, faults in self.judged
            for fault in faults
            if fault.is_of_memory or not only_of_memory
        )
        return list(dict.fromkeys(lines))

    def gate(self) -> Gate:
        """Returns the gate of `vet --fail`, which a slow card or one with bad memory fails."""
        rows = [row for row, _ in self.judged]
        slow = [
            f"{_place(row)} is {row.ratio:.3f} of {row.expected:.5g}, past {row.ratio_limit:.3f}"
            for row in rows
            if row.outcome == "slow"
        ]
        unjudged = [f"{_place(row)}: {row.reason}" for row in rows if row.outcome == "unjudged"]
        return Gate([*self.faults_in_words(only_of_memory=True), *slow], unjudged, len(rows) - len(unjudged))


def vetting(selection: Selection, references: Sequence[Reference], metrics: Sequence[str] = ()) -> Vetting:
    """Judges the selected trials' cards. The slow come first, then the unjudged."""
    rows = [
        row
        for trials, metric in _trials_by_metric(selection, metrics)
        for row in vet(
            trials, metric, _figures_of_cards(selection, metric), partial(_reference_standard, references)
        )
        if selection.shows(row.host, row.measured_at)
    ]
    order = ("slow", "unjudged", "normal")
    rows.sort(
        key=lambda r: (order.index(r.outcome), r.host or "", r.node or "", r.job, r.metric, r.gpu or "")
    )
    faults = _faults(selection)
    return Vetting([(row, [f for f in faults[row.night, row.node] if _is_of(row, f)]) for row in rows])


def _trials_by_metric(selection: Selection, asked: Sequence[str]) -> Iterator[tuple[pd.DataFrame, Metric]]:
    """Yields each metric to judge, with the trials that are judged on it.

    Unless others are asked for, they are the throughput and what the suite declares, or else the duration.
    A case that the probe stopped, and that has no throughput, is judged on its step time.
    """
    trials, names = (
        selection.histories_with(asked)
        if asked
        else with_default_metrics(selection.histories, ["throughput"])
    )
    duration, step_time = METRICS["duration_s"], METRICS[PER_STEP_METRICS["duration_s"]]
    is_per_step = pd.Series(False, trials.index)
    if not asked:
        is_per_step = _in_any(trials, ["history_id"], _is_blanked(trials, duration))
        is_per_step &= ~_in_any(trials, ["history_id"], trials["throughput"].notna())
    if is_per_step.any():
        yield selection.histories[is_per_step], step_time
    is_judged = is_per_step.copy()
    for metric in map(metric_named, names):
        has_it = _in_any(
            trials, ["suite", "job"], trials[metric.column].notna() | _is_blanked(trials, metric)
        )
        if metric == step_time:
            has_it &= ~is_per_step
        ways = trials.get(fact_column(metric, "better"), pd.Series(None, trials.index)).astype(object)
        for way, directed in trials[has_it].groupby(ways.fillna("")):
            better: Any = metric.better or way or None
            if better or asked:
                is_judged[directed.index] = True
                yield directed, replace(metric, better=better)
    if not asked and not is_judged.all():
        yield selection.histories[~is_judged], duration


def _in_any(trials: pd.DataFrame, keys: list[str], is_true: "pd.Series[bool]") -> "pd.Series[bool]":
    """Returns for each trial whether this is true of any trial with the same keys."""
    return is_true.groupby([trials[key] for key in keys], dropna=False).transform("any")


def _is_blanked(trials: pd.DataFrame, metric: Metric) -> "pd.Series[bool]":
    """Returns for each trial whether it has no such figure to judge, because the probe stopped it."""
    flags = trials["stopped_when_measured"]
    return flags.isin([flag for flag in flags.unique() if why_not_judged(metric.name, flag)])


def _figures_of_cards(selection: Selection, metric: Metric) -> pd.DataFrame:
    """Returns the figures that jobs with several GPUs gave for each, as NAME_gpu0, NAME_gpu1 and so on."""
    pattern = re.compile(re.escape(metric.label if metric.is_own else metric.name) + r"_gpu(\d{1,4})")
    with selection.warehouse.reading() as connection:
        conditions = selection.wanted.with_peers_and_past(connection).conditions(connection)
        rows = [
            (*row, int(name[1]))
            for name in filter(None, map(pattern.fullmatch, selection.stored_names.own))
            for row in rows_of_metric(connection, name[0], ("trial_id", "value"), conditions)
        ]
    return pd.DataFrame(rows, columns=["trial_id", "value", "place"]).astype(
        {"trial_id": "str", "value": float}
    )


def _faults(selection: Selection) -> dict[tuple[int, str | None], list[Fault]]:
    """Returns the faults that GPUs reported, by night and node."""
    cards, trials = gpu_faults(selection.warehouse), selection.histories
    with_faults = trials[trials["trial_id"].isin({card.trial_id for card in cards})]
    places = {
        row[0]: (row[1], as_text(row[2]))
        for row in with_faults[["trial_id", "night", "nodes"]].to_numpy(dtype=object)
    }
    faults: dict[tuple[int, str | None], list[Fault]] = defaultdict(list)
    for card in (card for card in cards if card.trial_id in places):
        listed = faults[places[card.trial_id]]
        listed += [fault for fault in _faults_of(card) if fault not in listed]
    return faults


def _faults_of(card: Any) -> Iterator[Fault]:
    if card.uncorrected_ecc_errors:
        yield Fault(card.uuid, f"uncorrected ECC errors: {card.uncorrected_ecc_errors:.0f}", True)
    if card.remap_failed:
        yield Fault(card.uuid, "a bad row of memory could not be remapped", True)
    if card.remap_pending:
        yield Fault(card.uuid, "a bad row of memory is in use until the card is reset", True)
    if card.corrected_ecc_errors:
        yield Fault(card.uuid, f"corrected ECC errors: {card.corrected_ecc_errors:.0f}", False)
    if card.xid_count:
        yield Fault(card.uuid, f"Xid {card.xids}", False)
    link, best = (card.pcie_generation, card.pcie_width), (card.pcie_max_generation, card.pcie_max_width)
    if None not in (*link, *best) and (link[0] < best[0] or link[1] < best[1]):
        yield Fault(card.uuid, f"PCIe {link[0]} x{link[1]} under load, of {best[0]} x{best[1]}", False)


def _is_of(row: Vetted, fault: Fault) -> bool:
    return row.gpu is None or row.gpu.isdecimal() or fault.uuid in row.gpu.split(",")


def _named(row: Vetted, fault: Fault) -> str:
    return fault.words if row.gpu == fault.uuid else f"{fault.uuid}: {fault.words}"


def _machine(row: Vetted) -> str:
    return machine_name(row.host or "a host with no name", row.node)


def _place(row: Vetted) -> str:
    cards = f" ({row.gpu})" if row.gpu and "," not in row.gpu else ""
    return f"{_machine(row)}{cards}, {case_name(row.suite, row.job, row.parameters)}: {row.metric}"
