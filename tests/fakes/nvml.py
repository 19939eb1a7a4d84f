"""NVML's calls, answered by cards that a test sets up. Constants, structures and errors are real."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml as nvml

MIB = 2**20


@dataclass
class NvmlCard:
    """None is a reading that the card doesn't support."""

    uuid: str
    name: str = "Test GPU"
    instant_mw: int | None = 250_000
    average_mw: int | None = 444_000
    energy_mj: int | None = 1_000_000
    temp_c: int | None = 40
    util_pct: int | None = 90
    clock_events: int | None = 0
    pids: tuple = ()
    slices: tuple = ()
    xids: list = field(default_factory=list)
    lost: bool = False
    bus: int | None = None
    mig_mode: bool = False
    reserved_mib: int = 615
    """As on an H200."""
    used_mib: int | None = None
    """Unless it is given, what the processes hold and a little more for each."""
    process_mib: int | None = 400
    graphics_mib: dict = field(default_factory=dict)
    """By PID."""
    limit_mw: int | None = 700_000
    application_mhz: tuple | None = None
    ecc_errors: tuple | None = None
    """Corrected and uncorrected."""
    remapped_rows: tuple | None = None
    link: tuple | None = None
    best_link: tuple | None = None
    sends_events: bool = True
    numa_node: int | None = None
    is_forbidden: bool = False


def fake_nvml(monkeypatch, cards, init_error=None):
    def answer(read):
        def call(card, *arguments):
            if getattr(card, "lost", False):
                raise nvml.NVMLError(nvml.NVML_ERROR_GPU_IS_LOST)
            if (value := read(card, *arguments)) is None:
                raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        return call

    def init():
        if init_error:
            raise nvml.NVMLError(init_error)

    def handle(index):
        if cards[index].is_forbidden:
            raise nvml.NVMLError(nvml.NVML_ERROR_NO_PERMISSION)
        return cards[index]

    def unsupported(*_):
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    def next_event(events, _timeout_ms):
        if not (events and events[0].xids):
            raise nvml.NVMLError(nvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=events[0].xids.pop(0))

    of_card = {
        "UUID": lambda card: card.uuid,
        "Name": lambda card: card.name,
        "MemoryInfo": _memory,
        "NumaNodeId": lambda card: card.numa_node,
        "PciInfo": lambda card: None if card.bus is None else nvml.nvmlPciInfo_t(bus=card.bus),
        "PowerManagementLimit": lambda card: card.limit_mw,
        "PowerManagementLimitConstraints": lambda _: [200_000, 700_000],
        "ApplicationsClock": lambda card, kind: (
            card.application_mhz and card.application_mhz[kind == nvml.NVML_CLOCK_GRAPHICS]
        ),
        "GraphicsRunningProcesses": lambda card: [_process(*held) for held in card.graphics_mib.items()],
        "PowerUsage": lambda card: card.average_mw,
        "TotalEnergyConsumption": lambda card: card.energy_mj,
        "Temperature": lambda card, _: card.temp_c,
        "UtilizationRates": lambda card: SimpleNamespace(gpu=card.util_pct, memory=card.util_pct),
        "CurrentClocksThrottleReasons": lambda card: card.clock_events,
        "CurrentClocksEventReasons": lambda card: card.clock_events,
        "ComputeRunningProcesses": lambda card: [_process(pid, card.process_mib) for pid in card.pids],
        "FieldValues": lambda card, ids: [_field(card, field_id) for field_id in ids],
        "MigMode": lambda card: [int(bool(card.slices or card.mig_mode))] * 2,
        "TotalEccErrors": lambda card, kind, _: card.ecc_errors and card.ecc_errors[kind],
        "RemappedRows": lambda card: card.remapped_rows,
        "CurrPcieLinkGeneration": lambda card: card.link and card.link[0],
        "CurrPcieLinkWidth": lambda card: card.link and card.link[1],
        "MaxPcieLinkGeneration": lambda card: card.best_link and card.best_link[0],
        "MaxPcieLinkWidth": lambda card: card.best_link and card.best_link[1],
        "MaxMigDeviceCount": lambda _: 7,
        "MigDeviceHandleByIndex": lambda card, n: NvmlCard(card.slices[n]) if n < len(card.slices) else None,
    }
    calls = {name: unsupported for name in dir(nvml) if name.startswith(("nvmlDevice", "nvmlSystem"))}
    calls = {name: call for name, call in calls.items() if callable(getattr(nvml, name))}
    calls |= {f"nvmlDeviceGet{name}": answer(read) for name, read in of_card.items()}
    calls |= {
        "nvmlInit": init,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlSystemGetCudaDriverVersion": lambda: 13_000,
        "nvmlEventSetCreate": list,
        "nvmlDeviceRegisterEvents": lambda card, _, events: (
            events.append(card) if card.sends_events else unsupported()
        ),
        "nvmlEventSetWait": next_event,
    }
    for name, call in calls.items():
        monkeypatch.setattr(nvml, name, call)


def _memory(card, version=None):
    """The first version of the call counts what the driver reserves as used."""
    used_mib = len(card.pids) * (card.process_mib + 9) if card.used_mib is None else card.used_mib
    total, reserved, used = 80 * 2**30, card.reserved_mib * MIB, used_mib * MIB
    if version:
        return nvml.c_nvmlMemory_v2_t(total=total, reserved=reserved, used=used, free=total - reserved - used)
    return nvml.c_nvmlMemory_t(total=total, used=reserved + used, free=total - reserved - used)


def _process(pid, held_mib):
    return SimpleNamespace(pid=pid, usedGpuMemory=held_mib and held_mib * MIB)


def _field(card, field_id):
    answer = nvml.c_nvmlFieldValue_t(fieldId=field_id, nvmlReturn=nvml.NVML_ERROR_NOT_SUPPORTED)
    if field_id == nvml.NVML_FI_DEV_POWER_INSTANT and card.instant_mw is not None:
        answer.nvmlReturn, answer.valueType = nvml.NVML_SUCCESS, nvml.NVML_VALUE_TYPE_UNSIGNED_INT
        answer.value.uiVal = card.instant_mw
    return answer
