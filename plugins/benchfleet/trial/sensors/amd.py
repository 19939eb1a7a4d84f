"""AMD GPUs, through amdsmi, which answers "N/A" for what a card doesn't have."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import amdsmi

from benchfleet.trial.sensors.gpu import (
    MIB,
    POWER_CAP,
    THERMAL,
    Gpu,
    GpuInfo,
    GpuLost,
    GpuSetting,
    GpuSystem,
    Health,
    Link,
    Totals,
    plausible,
    plausible_link,
    plausible_power_w,
    unlisted_bytes,
)

# Version 1.3 of the kernel's `gpu_metrics`: its size and version first, and `indep_throttle_status` last.
_METRICS_TABLE = struct.Struct("<HBB108xQ")
_POWER_AND_CURRENT_FLAGS = 0xFF_FFFF
_HEAT_FLAGS = 0xFFFF << 32
_HOTSPOT_FLAG = 1 << 36
_HEAT_COUNTS = (
    "prochot_residency_acc",
    "socket_thm_residency_acc",
    "vr_thm_residency_acc",
    "hbm_thm_residency_acc",
)

_STATUS_NOT_FOUND = 31
_TWO_DIE_DEVICE_IDS = ("0x7408", "0x740c")  # MI250X and MI250.
# amdsmi doesn't say how much the driver holds for itself. An idle MI300X shows nearly 300 MiB in use.
_DRIVER_BYTES = 512 * MIB
_NEAR_CRITICAL_C = 5
_PCIE_GENERATION_BY_MT_PER_S = {2500: 1, 5000: 2, 8000: 3, 16_000: 4, 32_000: 5, 64_000: 6}


def open_amd(host_root: Path) -> GpuSystem:
    """Returns the host's AMD GPUs."""
    try:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except amdsmi.AmdSmiException as error:
        return GpuSystem(vendor="amd", problem=f"amdsmi: {error}")
    cards: list[AmdGpu] = []
    lost, driver = [], None
    for index, handle in enumerate(handles):
        try:
            driver = driver or _entry("gpu_driver_info", handle, "driver_version")
            cards.append(AmdGpu(handle, index, host_root))
        except GpuLost:
            lost.append(index)
    _join_parts(cards)
    return GpuSystem(list[Gpu](cards), "amd", driver, None, tuple(lost))


class AmdGpu(Gpu):
    """One AMD GPU, which may be one die or one partition of a board."""

    def __init__(self, handle: Any, index: int, host_root: Path) -> None:
        self._handle = handle
        serial = _entry("gpu_asic_info", handle, "asic_serial")
        # ROCR_VISIBLE_DEVICES doesn't take amdsmi's own UUID. Before ROCm 6.4, only the serial gives its id.
        uuid = _entry("gpu_enumeration_info", handle, "hip_uuid") or (serial and f"GPU-{serial[2:].lower()}")
        if not uuid:
            raise GpuLost("it has no id")
        self.has_two_dies = _entry("gpu_asic_info", handle, "device_id") in _TWO_DIE_DEVICE_IDS
        self.board_serial = _entry("gpu_board_info", handle, "product_serial")
        self.pci_slot = (_read("gpu_device_bdf", handle) or "").rpartition(".")[0]
        is_partition = _read("gpu_compute_partition", handle) in ("DPX", "TPX", "QPX", "CPX")
        memory_mib = plausible(_entry("gpu_vram_usage", handle, "vram_total"), 2**30)
        self.info = GpuInfo(
            uuid=uuid,
            index=index,
            name=_entry("gpu_asic_info", handle, "market_name"),
            memory_bytes=None if memory_mib is None else int(memory_mib * MIB),
            counter_tick_s=0.001,
            gpus_on_meter=2 if self.has_two_dies or is_partition else 1,
            best_link=self._link("pcie_static", "max_pcie_speed", "max_pcie_width"),
        )
        self._highest_limit_w = self._limit_w("max_power_cap")
        render_node = _entry("gpu_enumeration_info", handle, "drm_render")
        self._metrics_file = host_root / f"sys/class/drm/renderD{render_node}/device/gpu_metrics"
        self._residencies = _Residencies()

    def power_w(self) -> float | None:
        power = _read("power_info", self._handle) or {}
        readings = (power.get(key) for key in ("current_socket_power", "average_socket_power"))
        plausible_w = (plausible_power_w(watts, self._highest_limit_w) for watts in readings)
        return next(filter(None, plausible_w), None)

    def energy_j(self) -> float | None:
        counter = _read("energy_count", self._handle) or {}
        ticks = plausible(counter.get("energy_accumulator"), 2**62)
        microjoules_per_tick = plausible(counter.get("counter_resolution"), 1e6)
        return ticks * microjoules_per_tick / 1e6 if ticks and microjoules_per_tick else None

    def health(self) -> Health:
        handle = self._handle
        activity = _read("gpu_activity", handle) or {}
        clock = _read("clock_info", handle, amdsmi.AmdSmiClkType.GFX) or {}
        memory_bytes = self._used_bytes()
        processes = _read("gpu_process_list", handle)
        unlisted = None
        if processes is not None:
            # 0 is what amdsmi gives for a process whose memory it may not read.
            held_bytes = [process.get("memory_usage", {}).get("vram_mem") or None for process in processes]
            unlisted = unlisted_bytes(memory_bytes, [_DRIVER_BYTES, *held_bytes], self._used_bytes)
        return Health(
            temp_c=self._hotspot_c(amdsmi.AmdSmiTemperatureMetric.CURRENT),
            util_pct=plausible(activity.get("gfx_activity"), 101),
            memory_util_pct=plausible(activity.get("umc_activity"), 101),
            memory_bytes=memory_bytes,
            clock_mhz=plausible(clock.get("clk"), 20_000),
            clock_events=_clock_events(self._metrics_file, self._is_near_critical),
            pids=None if processes is None else frozenset(process["pid"] for process in processes),
            unlisted_bytes=unlisted,
        )

    def totals(self) -> Totals:
        throttled_s, capped_s = self._residencies.seconds(_read("gpu_metrics_info", self._handle) or {})
        errors = _read("gpu_total_ecc_count", self._handle) or {}
        return Totals(
            throttled_s,
            capped_s,
            uncorrected_ecc_errors=plausible(errors.get("uncorrectable_count"), 2**31),
            corrected_ecc_errors=plausible(errors.get("correctable_count"), 2**31),
        )

    def link(self) -> Link | None:
        return self._link("pcie_metric", "pcie_speed", "pcie_width")

    def setting(self, name: GpuSetting) -> str | None:
        limit_w = self._limit_w("power_cap") if name == "gpu_power_limit" else None
        return f"{limit_w:g}" if limit_w else None

    def _link(self, part: str, speed_key: str, width_key: str) -> Link | None:
        link = _entry("pcie_info", self._handle, part) or {}
        return plausible_link(_PCIE_GENERATION_BY_MT_PER_S.get(link.get(speed_key, 0)), link.get(width_key))

    def _limit_w(self, key: str) -> float | None:
        return round(plausible(_entry("power_cap_info", self._handle, key), 10_000, scale=1e6) or 0) or None

    def _used_bytes(self) -> float | None:
        used_mib = _entry("gpu_vram_usage", self._handle, "vram_used")
        return plausible(used_mib, (self.info.memory_bytes or 2**50) + 1, scale=1 / MIB)

    def _hotspot_c(self, metric: Any) -> float | None:
        reading = _read("temp_metric", self._handle, amdsmi.AmdSmiTemperatureType.HOTSPOT, metric)
        return plausible(reading, 200) or None

    def _is_near_critical(self) -> bool:
        metrics = amdsmi.AmdSmiTemperatureMetric
        now_c, critical_c = self._hotspot_c(metrics.CURRENT), self._hotspot_c(metrics.CRITICAL)
        return now_c is None or critical_c is None or now_c >= critical_c - _NEAR_CRITICAL_C


def _join_parts(cards: list[AmdGpu]) -> None:
    """Marks the GPUs that share a board, whose one power sensor the first of them reads."""
    boards: list[list[AmdGpu]] = []
    for card in cards:
        if boards and _is_part_of(card, boards[-1]):
            boards[-1].append(card)
        else:
            boards.append([card])
    for first, *others in boards:
        first.info = replace(first.info, gpus_on_meter=max(first.info.gpus_on_meter, 1 + len(others)))
        for other in others:
            other.info = replace(other.info, metered_by=first.info.uuid)


def _is_part_of(card: AmdGpu, board: list[AmdGpu]) -> bool:
    first = board[0]
    if not (first.has_two_dies and card.has_two_dies):
        return bool(card.pci_slot) and card.pci_slot == first.pci_slot
    # A scheduler can hide dies, so two that are listed together may be on different boards.
    is_same_board = None in (first.board_serial, card.board_serial) or first.board_serial == card.board_serial
    return len(board) == 1 and is_same_board and first.power_w() is not None and card.power_w() is None


def _clock_events(metrics_file: Path, is_near_critical: Callable[[], bool]) -> int | None:
    """Returns why a Radeon or a card before the MI300 has slowed down, as NVML's bits.

    It reads the kernel's table, since amdsmi merges heat and the power cap into one yes or no.
    """
    try:
        size, major, minor, flags = _METRICS_TABLE.unpack_from(metrics_file.read_bytes())
    except (OSError, struct.error):
        return None
    if (size, major, minor) != (_METRICS_TABLE.size, 1, 3) or flags == 2**64 - 1:
        return None
    if flags & _HOTSPOT_FLAG and not is_near_critical():  # Recent Radeons raise this flag even when cold.
        flags &= ~_HOTSPOT_FLAG
    return (THERMAL if flags & _HEAT_FLAGS else 0) | (POWER_CAP if flags & _POWER_AND_CURRENT_FLAGS else 0)


class _Residencies:
    """Time throttled on an MI300 or later, whose firmware counts the cycles under each limit."""

    def __init__(self) -> None:
        self._first: tuple[float, Mapping[str, Any]] | None = None

    def seconds(self, metrics: Mapping[str, Any]) -> tuple[float | None, float | None]:
        """Returns the seconds slowed by heat, and by the power cap, since the first call."""
        now_s = time.monotonic()
        self._first = first_s, first = self._first or (now_s, metrics)

        def growth(key: str) -> float | None:
            before, after = plausible(first.get(key), 2**63), plausible(metrics.get(key), 2**63)
            return None if before is None or after is None or after < before else after - before

        def longest_s(*keys: str) -> float | None:
            counts = [count for count in map(growth, keys) if count is not None]
            cycles = growth("accumulation_counter")
            if not counts or cycles is None or (not cycles and metrics is not first):
                return None
            return (now_s - first_s) * min(max(counts) / cycles, 1) if cycles else 0

        return longest_s(*_HEAT_COUNTS), longest_s("ppt_residency_acc")


def _read(what: str, *arguments: Any) -> Any:
    """Calls an amdsmi getter by name, because which ones exist depends on the host's ROCm."""
    call = getattr(amdsmi, f"amdsmi_get_{what}", None)
    try:
        return call and call(*arguments)
    except amdsmi.AmdSmiException as error:
        if getattr(error, "err_code", None) == _STATUS_NOT_FOUND:
            raise GpuLost(str(error)) from None
        return None


def _entry(what: str, handle: Any, key: str) -> Any:
    value = (_read(what, handle) or {}).get(key)
    return None if value in ("N/A", "") else value
