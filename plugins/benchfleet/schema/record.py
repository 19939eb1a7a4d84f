"""What a host saw of a trial, before anything is worked out. This is the format of `record.json`.

With the samples and the job's events, it is all that the figures come from. A new field needs a default, so
that earlier records can still be read.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from benchfleet.schema.measurement import FORMAT_VERSION, Measurement

ProcessOwner = Literal["job", "stranger", "unknown"]


class IdleReading(BaseModel):
    """A GPU's temperature and power at rest."""

    temp_c: float | None
    power_w: float | None


class GpuRecord(BaseModel):
    """One of the job's cards, from the job's start to its exit."""

    uuid: str
    index: int
    name: str | None = None
    has_mig_slices: bool = False
    counter_tick_s: float
    idle: IdleReading | None = None
    """Just before the job, if the card was seen at rest."""
    baseline: IdleReading | None = None
    """What the host has learnt of the card at rest."""
    start_temp_c: float | None = None
    temp_max_c: float | None = None
    util_mean_pct: float | None = None
    util_max_pct: float | None = None
    clock_mean_mhz: float | None = None
    memory_max_bytes: float | None = None
    throttled_s: float | None = None
    power_capped_s: float | None = None
    uncorrected_ecc_errors: float | None = None
    xids: list[int] = []
    lost: str | None = None
    began_unused: bool = False
    """It had no process, work or foreign memory when the job started."""
    lists_processes: bool = False
    pids: dict[ProcessOwner, list[int]] = {}
    unaccounted: str | None = None
    """Work or memory on the card that its listed processes don't explain."""
    gpus_on_meter: int = 1
    """How many GPUs its power sensor covers, where one board shows as several."""
    metered_by: str | None = None
    """The UUID of the GPU that reads the sensor for this one."""
    start_settings: dict[str, str] = {}
    """`gpu_power_limit` and `gpu_clocks`, where the card tells them."""
    end_settings: dict[str, str] = {}
    clock_max_mhz: float | None = None
    memory_clock_max_mhz: float | None = None
    corrected_ecc_errors: float | None = None
    reports_xids: bool = False
    """Whether no `xids` means that there were none."""
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    link_under_load: tuple[int, int] | None = None
    """The PCIe generation and width."""
    best_link: tuple[int, int] | None = None

    def steady_setting(self, name: str) -> str | None:
        """Returns a setting's value, or None unless the job ended with the value that it began with."""
        value = self.start_settings.get(name)
        return value if self.end_settings.get(name, value) == value else None


class LostValues(BaseModel):
    """The values of one key that a job printed, and that could not be read."""

    count: int = 0
    first: str


class ParseStats(BaseModel):
    """What the job's output held besides the events that were read from it."""

    unreadable_lines: int = 0
    first_unreadable: str = ""
    lost: dict[str, LostValues] = {}
    """By key, or under `unknown` where the parser couldn't tell."""
    events_are_cut: bool = False
    """`events.jsonl` lacks some, so the figures can't be worked out from it again."""
    better_parser: str | None = None
    """For a job that gave no throughput: another parser, which its output looks to be for."""
    is_free_form: bool = False
    """It was read as JSON lines or by a pattern, so only the job knows whose work a line reports."""


class MemoryReading(NamedTuple):
    """What the job's processes held together, with each shared page counted once."""

    t_s: float
    """Since the job's start."""
    peak_bytes: int
    """The most that had been resident so far."""
    allocated_bytes: int | None
    """What was resident then, without mapped files and loaders' queues, whose filling is no leak."""


class Record(BaseModel):
    """What a host saw of one run of a job, besides its samples and events."""

    format_version: int = FORMAT_VERSION
    described: Measurement
    """The trial, its environment, how its job ended, and the findings that need no figure."""
    started_s: float
    """The job's start on the host's monotonic clock, on which the samples and events were timed."""
    duration_s: float
    paused_s: float = 0
    """For how long the measuring process didn't run."""
    exit_late_s: float = 0
    """By how much `duration_s` may be too long, because the job's exit was noticed only after a pause."""
    job_was_stopped: bool = False
    heard: ParseStats = ParseStats()
    throughput_unit: str | None = None
    """As the suite states it."""
    gpus: list[GpuRecord] = []
    asked_for_gpus: bool = False
    is_in_a_pod: bool = False
    """Its GPUs were given to it alone, and it can't see the process ids that the driver lists."""
    why_no_gpu: str = "This host has no GPU."
    power_interval_s: float
    sampler_failed: bool = False
    rapl_problems: dict[str, str] = {}
    """By domain."""
    job_cpu_s: float | None = None
    host_cpu_busy_s: float | None = None
    host_cpu_total_s: float | None = None
    rest_s: float | None = None
    price_usd_per_hour: float | None = None
    grid_g_co2_per_kwh: float | None = None
    events_sha256: str | None = None
    """Of `events.jsonl`, in which one changed digit would still give plausible figures."""
    probe: dict[str, Any] | None = None
    """The job's options for the probe. None without the probe."""
    probe_sha256: str | None = None
    """Of `probe.jsonl`. None if no process loaded the probe."""
    job_memory: list[MemoryReading] = []
    rank_count: int = 0
    """How many of the job's processes here had different ranks in their environments."""
    may_diverge: bool = False

    @property
    def meters(self) -> list[GpuRecord]:
        """The cards whose energies add up to the job's: all but those that another one reads for."""
        uuids = {card.uuid for card in self.gpus}
        return [card for card in self.gpus if card.metered_by not in uuids]

    def job_time_s(self, at_s: float | None) -> float:
        """Returns a monotonic time as seconds into the job. A line that came after its exit counts at it."""
        return 0.0 if at_s is None else min(max(at_s - self.started_s, 0.0), self.duration_s)

    def is_shared(self, card: GpuRecord) -> bool:
        """Returns whether the card's power sensor also counts hardware that the job wasn't given."""
        meter = card.metered_by or card.uuid
        given = [other for other in self.gpus if meter in (other.uuid, other.metered_by)]
        needed = max(other.gpus_on_meter for other in given)
        return card.has_mig_slices or len(given) < needed or all(other.metered_by for other in given)
