"""CPU package and DRAM energy, from Linux's RAPL counters."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from benchfleet.clock import Clock

Domain = Literal["cpu", "dram"]
DOMAINS: tuple[Domain, ...] = ("cpu", "dram")
READ_PERMISSION_REMEDY = (
    'sudo chgrp "$(id -gn)" /sys/class/powercap/intel-rapl:*/energy_uj && '
    "sudo chmod g+r /sys/class/powercap/intel-rapl:*/energy_uj"
)
_MOST_MISSED_POLLS = 20
_IMPOSSIBLE_POWER_W = 3000  # Several times what any one package draws.
_SAME_COUNTER_WITHIN_UJ = 1_000_000  # A counter moves on between two readings of it.


class _Zone:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        self.total_uj = 0
        self.problem: str | None = None
        self.lost_wrap = False
        self.last_uj: int | None = None
        self._last_s = 0.0
        self._misses = 0

    def poll(self, now_s: float) -> None:
        try:
            now_uj = int((self.folder / "energy_uj").read_bytes())
        except PermissionError:
            self.problem = f"Reading RAPL is denied. Allow it with: {READ_PERMISSION_REMEDY}"
            return
        except (OSError, ValueError):
            self._misses += 1
            if self._misses > _MOST_MISSED_POLLS:
                self.problem = f"RAPL's {self.name} doesn't answer."
            return
        if self.last_uj is not None:
            step_uj = now_uj - self.last_uj + (self._range_uj() if now_uj < self.last_uj else 0)
            # A counter that was reset looks like one that wrapped, but for the energy that this implies.
            if step_uj / 1e6 > _IMPOSSIBLE_POWER_W * max(now_s - self._last_s, 1):
                self.problem = f"RAPL's {self.name} jumped by {step_uj / 1e6:,.0f} J, which no CPU can."
                self.lost_wrap = True
            self.total_uj += step_uj
        self.last_uj, self._last_s, self._misses = now_uj, now_s, 0

    def why_unread(self) -> str | None:
        is_silent = self.last_uj is None and self._misses
        return self.problem or (f"RAPL's {self.name} doesn't answer." if is_silent else None)

    def _range_uj(self) -> int:
        try:
            range_uj = int((self.folder / "max_energy_range_uj").read_bytes())
        except (OSError, ValueError):
            range_uj = 0
        if range_uj < (self.last_uj or 0):
            self.problem = f"RAPL's {self.name} wrapped, and its max_energy_range_uj is unreadable."
            self.lost_wrap = True
        return range_uj


class _Package:
    """One CPU package's dies. Intel's count separately, while AMD's all show the package's counter."""

    def __init__(self, dies: list[_Zone]) -> None:
        self.dies = dies
        self._votes_for_mirrored = 0

    def poll(self, now_s: float) -> None:
        before_uj = [die.total_uj for die in self.dies]
        for die in self.dies:
            if die.problem is None:
                die.poll(now_s)
        if before_uj != [die.total_uj for die in self.dies]:
            # By majority, since a wrap or a pause can fall between the readings of two dies.
            readings_uj = [die.last_uj or 0 for die in self.dies]
            agree = max(readings_uj) - min(readings_uj) <= _SAME_COUNTER_WITHIN_UJ
            self._votes_for_mirrored += 1 if agree else -1

    @property
    def total_uj(self) -> int:
        return self.dies[0].total_uj if self._votes_for_mirrored > 0 else sum(d.total_uj for d in self.dies)


class Rapl:
    """A host's RAPL counters. They can wrap within minutes, so they must be polled more often than that."""

    def __init__(self, host_root: Path, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        folders = _zone_folders(host_root / "sys/class/powercap")
        names = {folder.name: name for folder, name in folders.items()}
        dies: dict[Domain, dict[str, list[_Zone]]] = {domain: {} for domain in DOMAINS}
        for folder, name in folders.items():
            # `psys` holds the packages, and `core` and `uncore` are parts of them.
            if name == "dram" or name.startswith("package"):
                top = ":".join(folder.name.split(":")[:2])
                package = names.get(top, top).partition("-die-")[0]
                dies["dram" if name == "dram" else "cpu"].setdefault(package, []).append(_Zone(folder))
        self._packages = {domain: list(map(_Package, dies[domain].values())) for domain in DOMAINS}
        self._zones = {d: [die for package in self._packages[d] for die in package.dies] for d in DOMAINS}

    def poll(self) -> None:
        """Reads every counter, and adds its rise to its total."""
        now_s = self._clock.monotonic_s()
        for packages in self._packages.values():
            for package in packages:
                package.poll(now_s)

    def energy_j(self, domain: Domain) -> float | None:
        """Returns the domain's energy since the first poll, or None if it can't be read."""
        return None if self._why_unread(domain) else sum(p.total_uj for p in self._packages[domain]) / 1e6

    def problem(self, domain: Domain) -> str | None:
        """Returns why the domain's readings so far can't be used, or None."""
        zones = self._zones[domain]
        still = [zone.name for zone in zones if not zone.total_uj]
        is_partial = 0 < len(still) < len(zones)
        return self._why_unread(domain) or (f"RAPL's {still[0]} stood still." if is_partial else None)

    def _why_unread(self, domain: Domain) -> str | None:
        if not self._zones[domain]:
            return f"This host has no RAPL {'package' if domain == 'cpu' else 'dram'} zone."
        return next(filter(None, (zone.why_unread() for zone in self._zones[domain])), None)

    def lost_wraps(self) -> list[str]:
        """Returns a sentence for each counter that wrapped or jumped by an unknown amount."""
        return [str(zone.problem) for zones in self._zones.values() for zone in zones if zone.lost_wrap]


def _zone_folders(powercap: Path) -> dict[Path, str]:
    """Returns each zone's folder and name once, though sysfs lists it flat, nested and through MMIO."""
    for interface in ("intel-rapl", "intel-rapl-mmio"):
        zone = f"{interface}:*"
        patterns = (zone, f"{zone}/{zone}", f"{interface}/{zone}", f"{interface}/{zone}/{zone}")
        names = (name for pattern in patterns for name in powercap.glob(f"{pattern}/name"))
        if zones := {name.parent.name: name for name in names}:
            return {name.parent: name.read_text().strip() for name in zones.values()}
    return {}
