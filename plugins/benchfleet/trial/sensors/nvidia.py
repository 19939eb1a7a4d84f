"""NVIDIA GPUs, through NVML."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from benchfleet.trial.sensors.gpu import (
    MIB,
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

_THROTTLE_FIELDS = [
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
]
_MEMBER_OF_VALUE_TYPE = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# A desktop keeps small graphics processes on a card at all times. A larger one is somebody's work.
_LARGEST_DESKTOP_PROCESS_BYTES = 1024 * MIB
# Older drivers can't be asked whether a card is a NUMA node, which these are.
_SUPERCHIP = re.compile(r"\bG[HB][23]00\b")


def open_nvidia() -> GpuSystem | None:
    """Returns the host's NVIDIA GPUs, or None if it has no NVIDIA driver."""
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        return GpuSystem(vendor="nvidia", problem=f"NVML: {error}")
    gpus: list[NvidiaGpu] = []
    lost = []
    for index in range(count):
        try:
            gpus.append(NvidiaGpu(nvml.nvmlDeviceGetHandleByIndex(index), index))
        except GpuLost:
            lost.append(index)
        except nvml.NVMLError as error:
            # NVML also counts the cards that a cgroup keeps for other jobs. CUDA doesn't, and nor do we.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                lost.append(index)
    if count and not (gpus or lost):
        return GpuSystem(vendor="nvidia", problem=f"NVML: no permission to use any of the {count} GPU(s)")
    cuda = _read(nvml.nvmlSystemGetCudaDriverVersion)
    cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
    driver_version = _read(nvml.nvmlSystemGetDriverVersion)
    numbers = {} if lost or any(gpu.is_in_mig_mode for gpu in gpus) else _in_bus_order(gpus)
    return GpuSystem([*gpus], "nvidia", driver_version, cuda_version, tuple(lost), cuda_numbers=numbers)


def _in_bus_order(gpus: list[NvidiaGpu]) -> dict[str, int]:
    """Returns each UUID's place on the PCI bus. NVML's own order is usually that, but not surely."""
    return {gpu.info.uuid: number for number, gpu in enumerate(sorted(gpus, key=lambda gpu: gpu.pci_address))}


class NvidiaGpu(Gpu):
    """One NVIDIA GPU."""

    def __init__(self, handle: Any, index: int) -> None:
        self._handle = handle
        memory = _read(nvml.nvmlDeviceGetMemoryInfo, handle)
        mig_mode = _read(nvml.nvmlDeviceGetMigMode, handle)
        self.is_in_mig_mode = bool(mig_mode) and mig_mode[0] == nvml.NVML_DEVICE_MIG_ENABLE
        pci = _read(nvml.nvmlDeviceGetPciInfo, handle)
        self.pci_address = (pci.domain, pci.bus, pci.device) if pci else ()
        self.info = GpuInfo(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            index=index,
            name=_read(nvml.nvmlDeviceGetName, handle),
            memory_bytes=memory and memory.total,
            mig_uuids=self._mig_uuids() if self.is_in_mig_mode else (),
            best_link=plausible_link(
                _read(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
                _read(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
            ),
        )
        # Drivers before 510 lack this call, and leave what they reserve out of the memory in use.
        detailed_memory = _read(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        self._reserved_bytes = detailed_memory.reserved if detailed_memory else 0
        numa_node = plausible(_read(nvml.nvmlDeviceGetNumaNodeId, handle), 2**16)
        self._is_numa_node = numa_node is not None or _SUPERCHIP.search(self.info.name or "") is not None
        limits_mw = _read(nvml.nvmlDeviceGetPowerManagementLimitConstraints, handle)
        self._highest_limit_w = plausible(limits_mw and limits_mw[1], 10_000, scale=1000)
        self._has_instant_power = self._fields([nvml.NVML_FI_DEV_POWER_INSTANT])[0] is not None
        self._xid_events: Any = None
        self._reports_xids = False
        self._xids: list[int] = []

    def power_w(self) -> float | None:
        # On cards that have the instant field, the plain call is an average over the last second.
        if self._has_instant_power:
            [milliwatts] = self._fields([nvml.NVML_FI_DEV_POWER_INSTANT])
        else:
            milliwatts = _read(nvml.nvmlDeviceGetPowerUsage, self._handle)
        return plausible_power_w(milliwatts, self._highest_limit_w, scale=1000)

    def energy_j(self) -> float | None:
        return plausible(_read(nvml.nvmlDeviceGetTotalEnergyConsumption, self._handle), 1e13, scale=1000)

    def health(self) -> Health:
        handle = self._handle
        rates = _read(nvml.nvmlDeviceGetUtilizationRates, handle)
        events = _read(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        temp_c = _read(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        pids, memory_bytes, unlisted = self._processes_and_memory()
        return Health(
            temp_c=plausible(temp_c, 200) or None,
            util_pct=plausible(rates and rates.gpu, 101),
            memory_util_pct=plausible(rates and rates.memory, 101),
            memory_bytes=memory_bytes,
            clock_mhz=self._clock_mhz(nvml.NVML_CLOCK_SM),
            clock_events=None if plausible(events, 2**31) is None else events,
            pids=pids,
            unlisted_bytes=unlisted,
            memory_clock_mhz=self._clock_mhz(nvml.NVML_CLOCK_MEM),
        )

    def totals(self) -> Totals:
        fields = self._fields([nvml.NVML_FI_DEV_PERF_POLICY_POWER, *_THROTTLE_FIELDS])
        capped_s, *throttled_s = (plausible(nanoseconds, 1e9, scale=1e9) for nanoseconds in fields)
        known_s = [seconds for seconds in throttled_s if seconds is not None]
        # The rows remapped after corrected and after uncorrected errors, then two flags.
        remapped = _read(nvml.nvmlDeviceGetRemappedRows, self._handle)
        return Totals(
            throttled_s=sum(known_s) if known_s else None,
            power_capped_s=capped_s,
            uncorrected_ecc_errors=self._ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            corrected_ecc_errors=self._ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            xids=self._read_xids(),
            reports_xids=self._reports_xids,
            remapped_rows=remapped and remapped[0] + remapped[1],
            remap_pending=remapped and bool(remapped[2]),
            remap_failed=remapped and bool(remapped[3]),
        )

    def link(self) -> Link | None:
        return plausible_link(
            _read(nvml.nvmlDeviceGetCurrPcieLinkGeneration, self._handle),
            _read(nvml.nvmlDeviceGetCurrPcieLinkWidth, self._handle),
        )

    def setting(self, name: GpuSetting) -> str | None:
        if name == "gpu_persistence":
            mode = _read(nvml.nvmlDeviceGetPersistenceMode, self._handle)
            return None if mode is None else str(mode)
        if name == "gpu_power_limit":
            limit_w = plausible(_read(nvml.nvmlDeviceGetPowerManagementLimit, self._handle), 10_000, 1000)
            return f"{limit_w:g}" if limit_w else None
        # Application clocks, which recent drivers no longer have. NVML can't read locked clocks back.
        kinds = (nvml.NVML_CLOCK_MEM, nvml.NVML_CLOCK_GRAPHICS)
        clocks_mhz = [_read(nvml.nvmlDeviceGetApplicationsClock, self._handle, kind) for kind in kinds]
        return ",".join(map(str, clocks_mhz)) if all(plausible(mhz, 20_000) for mhz in clocks_mhz) else None

    def _clock_mhz(self, kind: int) -> float | None:
        return plausible(_read(nvml.nvmlDeviceGetClockInfo, self._handle, kind), 20_000)

    def _ecc_errors(self, kind: int) -> float | None:
        count = _read(nvml.nvmlDeviceGetTotalEccErrors, self._handle, kind, nvml.NVML_VOLATILE_ECC)
        return plausible(count, 2**31)

    def _used_bytes(self) -> float | None:
        memory = _read(nvml.nvmlDeviceGetMemoryInfo, self._handle)
        return plausible(memory.used, min(memory.total + 1, 2**50)) if memory else None

    def _processes_and_memory(self) -> tuple[frozenset[int] | None, float | None, float | None]:
        """Returns the pids that use the card, the memory in use, and the part that none of them holds."""
        # Linux manages a NUMA node's memory: NVML's figure has cached files, and what ended processes left.
        used_bytes = None if self._is_numa_node else self._used_bytes()
        computing = _read(nvml.nvmlDeviceGetComputeRunningProcesses, self._handle)
        if computing is None:
            return None, used_bytes, None
        pids = {process.pid for process in computing}
        held_bytes = [self._reserved_bytes, *(process.usedGpuMemory for process in computing)]
        if self._is_numa_node:
            return frozenset(pids), sum(held_bytes) if pids and None not in held_bytes else None, None
        if unlisted_bytes(used_bytes, held_bytes, lambda: used_bytes) == 0:  # Saves a call at each reading.
            return frozenset(pids), used_bytes, 0
        graphics = _read(nvml.nvmlDeviceGetGraphicsRunningProcesses, self._handle) or ()
        drawing = [process for process in graphics if process.pid not in pids]
        pids |= {p.pid for p in drawing if (p.usedGpuMemory or 0) > _LARGEST_DESKTOP_PROCESS_BYTES}
        held_bytes += [process.usedGpuMemory for process in drawing]
        return frozenset(pids), used_bytes, unlisted_bytes(used_bytes, held_bytes, self._used_bytes)

    def _fields(self, field_ids: list[int]) -> list[float | None]:
        fields = _read(nvml.nvmlDeviceGetFieldValues, self._handle, field_ids)
        return [None] * len(field_ids) if fields is None else [_value(field) for field in fields]

    def _read_xids(self) -> tuple[int, ...]:
        """Returns the Xid errors since the first call, which the driver queues."""
        if self._xid_events is None and (events := _read(nvml.nvmlEventSetCreate)) is not None:
            self._xid_events = events
            _read(self._register_for_xids)
        while self._xid_events is not None and len(self._xids) < 100:
            if (event := _read(nvml.nvmlEventSetWait, self._xid_events, 0)) is None:
                break
            self._xids.append(event.eventData)
        return tuple(self._xids)

    def _register_for_xids(self) -> None:
        nvml.nvmlDeviceRegisterEvents(self._handle, nvml.nvmlEventTypeXidCriticalError, self._xid_events)
        self._reports_xids = True

    def _mig_uuids(self) -> tuple[str, ...]:
        places = range(_read(nvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) or 0)
        slices = (_read(nvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, place) for place in places)
        return tuple(nvml.nvmlDeviceGetUUID(handle) for handle in slices if handle is not None)


def _value(field: Any) -> float | None:
    is_read = field.nvmlReturn == nvml.NVML_SUCCESS
    return getattr(field.value, _MEMBER_OF_VALUE_TYPE[field.valueType]) if is_read else None


def _read(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
            raise GpuLost(str(error)) from None
        return None
