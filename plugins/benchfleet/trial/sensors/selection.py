"""Finding this host's GPUs, and choosing those that a job gets."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from benchfleet.errors import BenchfleetError
from benchfleet.suite.job import VISIBILITY_VARIABLES
from benchfleet.trial.sensors.gpu import Gpu, GpuSystem

_VISIBLE = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}


def open_gpus(host_root: Path) -> GpuSystem:
    """Returns this host's GPUs, importing only the library of the vendor that it finds."""
    from benchfleet.trial.sensors.nvidia import open_nvidia

    if (nvidia := open_nvidia()) is not None:
        return nvidia
    if not (host_root / "sys/class/kfd").exists():
        return GpuSystem()
    # amdsmi mirrors the structures of one release of ROCm's library, so ROCm's own copy goes first.
    rocm_copy = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "share/amd_smi"
    sys.path.insert(0, str(rocm_copy))
    try:
        from benchfleet.trial.sensors.amd import open_amd
    except Exception as error:  # Without ROCm's library, importing amdsmi raises OSError or KeyError.
        problem = f"amdsmi doesn't load from {rocm_copy} ({error}); install amd-smi-lib, or set ROCM_PATH"
        return GpuSystem(vendor="amd", problem=problem)
    finally:
        sys.path.remove(str(rocm_copy))
    return open_amd(host_root)


@dataclass(frozen=True)
class GpuSelection:
    """The GPUs that one job gets."""

    gpus: list[Gpu] = field(default_factory=list)
    """Each card once, even where the job has several of its MIG slices."""
    ids: list[str] = field(default_factory=list)
    """UUIDs, because CUDA, NVML and /dev number the cards differently."""
    vendor: str | None = None
    cuda_numbers: Mapping[str, int] = field(default_factory=dict)

    def env(self) -> dict[str, str]:
        """Returns the variables that show the job these GPUs, as numbers wherever those are certain."""
        if self.ids and all(gpu_id in self.cuda_numbers for gpu_id in self.ids):
            numbers = ",".join(str(self.cuda_numbers[gpu_id]) for gpu_id in self.ids)
            return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": numbers}
        return {_VISIBLE[self.vendor or "nvidia"]: ",".join(self.ids)}


def select_gpus(
    system: GpuSystem,
    requested: int | Sequence[int | str] | None,
    allowed: Sequence[int | str] | None,
    env: Mapping[str, str],
) -> GpuSelection:
    """Returns the GPUs for a count, for indexes or UUIDs, or for None, which means all.

    The fleet's `allowed` and `env` limit them. The same request gets the same cards every night, never
    whichever are free.
    """
    if requested in (0, []):
        return GpuSelection(vendor=system.vendor)
    usable = _usable_cards(system, allowed, env)
    if requested is None or isinstance(requested, int):
        ids = list(usable)[:requested]
        if requested is not None and len(ids) < requested:
            why = f" ({system.problem})" if system.problem else ""
            raise BenchfleetError(
                f"the job asks for {requested} GPU(s), and this host offers {len(ids)}{why}"
            )
    else:
        named = (gpu_id for name in requested for gpu_id in _ids_named(name, usable, required=True))
        ids = list(dict.fromkeys(named))
    cards = [usable[gpu_id] for gpu_id in ids]
    for card in cards:
        if isinstance(card, int):
            raise BenchfleetError(f"GPU {card} doesn't answer; reset or replace it")
    gpus = [card for card in dict.fromkeys(cards) if not isinstance(card, int)]
    return GpuSelection(gpus, ids, system.vendor, system.cuda_numbers)


def _usable_cards(
    system: GpuSystem, allowed: Sequence[int | str] | None, env: Mapping[str, str]
) -> dict[str, Gpu | int]:
    """Returns the cards by id, in PCI order. A lost one keeps its place, as its index."""
    cards: dict[str, Gpu | int] = {f"lost-{index}": index for index in system.lost_indexes}
    cards |= {gpu_id: gpu for gpu in system.gpus for gpu_id in gpu.info.mig_uuids or [gpu.info.uuid]}
    usable = dict(sorted(cards.items(), key=lambda item: _index(item[1])))
    variables = VISIBILITY_VARIABLES[1:] if system.vendor == "amd" else VISIBILITY_VARIABLES[:1]
    visible = next((env[name] for name in variables if name in env), None)
    if visible is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        mixed = len({gpu.info.name for gpu in system.gpus}) > 1
        if mixed and any(map(str.isdigit, names)) and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            raise BenchfleetError(
                f"{variables[0]} has numbers, which are ambiguous among different cards; put UUIDs there"
            )
        uuids = {str(number): uuid for uuid, number in system.cuda_numbers.items()}
        # CUDA stops reading the list at the first entry that names no card.
        named = takewhile(bool, (_ids_named(uuids.get(name, name), usable) for name in names))
        usable = {gpu_id: usable[gpu_id] for ids in named for gpu_id in ids}
    if allowed is not None:
        permitted = {gpu_id for name in allowed for gpu_id in _ids_named(name, usable, visible is None)}
        usable = {gpu_id: card for gpu_id, card in usable.items() if gpu_id in permitted}
    return usable


def _ids_named(name: int | str, cards: Mapping[str, Gpu | int], required: bool = False) -> list[str]:
    """Returns the ids that an index, a UUID or a unique start of one names: a card's are its slices'."""
    if str(name).isdigit():
        ids = [gpu_id for gpu_id, card in cards.items() if _index(card) == int(name)]
    else:
        uuids = {gpu_id: {gpu_id, c.info.uuid} for gpu_id, c in cards.items() if not isinstance(c, int)}
        meant = {uuid for both in uuids.values() for uuid in both if uuid.startswith(str(name))}
        if len(meant) > 1 and name not in meant:
            candidates = ", ".join(sorted(meant))
            raise BenchfleetError(f"GPU {name} could be any of {candidates}; give all of its UUID")
        ids = [gpu_id for gpu_id, both in uuids.items() if both & ({name} if name in meant else meant)]
    if required and not ids:
        offered = sorted({_index(card) for card in cards.values()})
        raise BenchfleetError(f"GPU {name} is not among those that this host offers: {offered or 'none'}")
    return ids


def _index(card: Gpu | int) -> int:
    return card if isinstance(card, int) else card.info.index
