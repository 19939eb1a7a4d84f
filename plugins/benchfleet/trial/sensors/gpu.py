"""The interface that every vendor's GPUs have. A reading that the card doesn't give is None, never 0."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

GpuSetting = Literal["gpu_persistence", "gpu_power_limit", "gpu_clocks"]

# NVML's clock event bits. Other vendors' readings are put in the same terms.
POWER_CAP = 0x4
HARDWARE_SLOWDOWN = 0x8
THERMAL = 0x20
THERMAL_OR_POWER_BRAKE = THERMAL | 0x40 | 0x80

MIB = 2**20
_BUSY_UTIL_PCT = 20
# A driver's books never balance exactly. This is half of what merely opening CUDA takes on an H200.
_UNLISTED_MARGIN_BYTES = 256 * MIB
_UNLISTED_MARGIN_SHARE = 0.005


class GpuLost(Exception):
    """The card has fallen off the bus, or needs a reset."""


class Link(NamedTuple):
    """A PCIe link."""

    generation: int
    width: int


@dataclass(frozen=True)
class GpuInfo:
    """The facts about a GPU that don't change while it is open."""

    uuid: str
    index: int
    name: str | None = None
    memory_bytes: int | None = None
    mig_uuids: tuple[str, ...] = ()
    counter_tick_s: float = 0.1
    """How often the energy counter moves."""
    gpus_on_meter: int = 1
    """How many GPUs its power sensor covers, where one board shows as several."""
    metered_by: str | None = None
    """The UUID of the GPU that reads the sensor for this one."""
    best_link: Link | None = None


@dataclass(frozen=True)
class Health:
    """One reading of a GPU's temperature, load, memory, clocks and processes."""

    temp_c: float | None = None
    util_pct: float | None = None
    memory_util_pct: float | None = None
    memory_bytes: float | None = None
    clock_mhz: float | None = None
    clock_events: int | None = None
    pids: frozenset[int] | None = None
    unlisted_bytes: float | None = None
    """Memory in use that neither the driver nor a listed process holds."""
    memory_clock_mhz: float | None = None

    @property
    def is_busy(self) -> bool:
        """Whether its utilisation shows real work."""
        return (self.util_pct or 0) > _BUSY_UTIL_PCT

    @property
    def is_in_use(self) -> bool:
        """Whether anything uses it. In a container the driver may hide processes, so load counts too."""
        return bool(self.pids or self.unlisted_bytes) or self.is_busy


@dataclass(frozen=True)
class Totals:
    """A GPU's counts that only grow, and so catch what happens between two readings."""

    throttled_s: float | None = None
    power_capped_s: float | None = None
    uncorrected_ecc_errors: float | None = None
    xids: tuple[int, ...] = ()
    reports_xids: bool = False
    corrected_ecc_errors: float | None = None
    remapped_rows: int | None = None
    """Rows of memory that the card has replaced with spares, in its life."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None


class Gpu(Protocol):
    """One GPU of any vendor. Any reading can raise GpuLost."""

    info: GpuInfo

    def power_w(self) -> float | None:
        """Returns the power that it draws now."""

    def energy_j(self) -> float | None:
        """Returns its energy counter, which is costly to read."""

    def health(self) -> Health:
        """Returns its temperature, load, memory, clocks and processes."""

    def totals(self) -> Totals:
        """Returns its counts of throttling and of errors."""

    def link(self) -> Link | None:
        """Returns its PCIe link as it is now. Only a card that knows its `best_link` is asked."""

    def setting(self, name: GpuSetting) -> str | None:
        """Returns a setting's value, in the form that the privileged helper takes."""


@dataclass(frozen=True)
class GpuSystem:
    """A host's GPUs and their driver."""

    gpus: list[Gpu] = field(default_factory=list)
    vendor: Literal["nvidia", "amd"] | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    lost_indexes: tuple[int, ...] = ()
    problem: str | None = None
    """Why a driver that is installed doesn't answer."""
    cuda_numbers: Mapping[str, int] = field(default_factory=dict)
    """By UUID, under CUDA_DEVICE_ORDER=PCI_BUS_ID. Empty where CUDA may count other cards than we do."""


def plausible(reading: object, limit: float, scale: float = 1) -> float | None:
    """Returns the scaled reading, or None for the text or huge number that means "not available"."""
    if isinstance(reading, bool) or not isinstance(reading, (int, float)):
        return None
    return reading / scale if 0 <= reading / scale < limit else None


def plausible_link(generation: object, width: object) -> Link | None:
    """Returns the link, or None unless both readings are plausible."""
    known_generation, known_width = plausible(generation, 16), plausible(width, 65)
    return Link(int(known_generation), int(known_width)) if known_generation and known_width else None


def plausible_power_w(reading: object, highest_limit_w: float | None, scale: float = 1) -> float | None:
    """Returns the power, or None if it is 0 or over twice the card's limit, which no card draws."""
    return plausible(reading, 2 * highest_limit_w if highest_limit_w else 10_000, scale) or None


def unlisted_bytes(
    used_bytes: float | None, held_bytes: Sequence[float | None], read_again: Callable[[], float | None]
) -> float | None:
    """Returns the memory in use that no listed holder has, or 0 if that is within the margin.

    `used_bytes` must have been read just before `held_bytes`.
    """
    if used_bytes is None or None in held_bytes:
        return None
    listed_bytes = sum(filter(None, held_bytes))
    allowed_bytes = listed_bytes * (1 + _UNLISTED_MARGIN_SHARE) + _UNLISTED_MARGIN_BYTES
    if used_bytes > allowed_bytes:  # The job may have freed memory between the two readings.
        used_bytes = min(used_bytes, read_again() or 0)
    return used_bytes - listed_bytes if used_bytes > allowed_bytes else 0
