"""benchfleet's folders, URLs and limits, from the environment."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from benchfleet.errors import BadInput

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries `dags/` and `include/` inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]


@dataclass(frozen=True)
class Settings:
    """The values of the `BENCHFLEET_*` environment variables."""

    home: Path
    include: Path
    host_root: Path = Path("/")
    store_url: str | None = None
    warehouse_url: str | None = None
    host_name: str | None = None
    unstable_pct: float = 20.0
    keep_bulky_days: float | None = None

    @classmethod
    def from_env(cls, include: Path | None = None) -> Self:
        """Reads the settings. `include` is the project's folder unless BENCHFLEET_INCLUDE names another."""

        def path(name: str, default: Path) -> Path:
            return Path(os.environ.get(name) or default).expanduser().absolute()

        project = Path("include") if Path("include/suites").is_dir() else SHIPPED / "include"
        return cls(
            home=path("BENCHFLEET_HOME", Path("~/.benchfleet")),
            include=path("BENCHFLEET_INCLUDE", include or project),
            host_root=path("BENCHFLEET_HOST_ROOT", Path("/")),
            store_url=os.environ.get("BENCHFLEET_STORE") or None,
            warehouse_url=os.environ.get("BENCHFLEET_WAREHOUSE") or None,
            host_name=os.environ.get("BENCHFLEET_HOST") or None,
            unstable_pct=_positive("BENCHFLEET_UNSTABLE_PCT") or cls.unstable_pct,
            keep_bulky_days=_positive("BENCHFLEET_KEEP_BULKY_DAYS"),
        )


def _positive(name: str) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise BadInput(f"{name} is {text!r}; give a number above 0")
