"""Python runs this at its start, because the probe's folder leads the job's PYTHONPATH.

It does nothing until the job imports a framework.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every Python's start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Importer = Callable[[Any, Callable[[], None]], None]

_FOLDER = os.path.dirname(__file__)


class ImportWatcher:
    """An import finder that finds nothing itself, and lets the probe act when certain modules load."""

    def __init__(self) -> None:
        self.importers: dict[str, Importer] = {}
        """By module name, what to call at its import. It gets the module, and what runs its code."""
        self._being_found: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Returns a watched module's usual spec, with a loader that calls the module's importer."""
        if name not in self.importers or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._being_found.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader, execute = spec.loader, spec.loader.exec_module

            def exec_module(module: Any) -> None:
                if module.__name__ != name:  # The modules of a zip file share one loader.
                    return execute(module)  # type: ignore[no-any-return]
                vars(loader).pop("exec_module", None)
                return self.importers[name](module, lambda: execute(module))

            loader.exec_module = exec_module
        return spec


def _import_framework(module: Any, execute: Callable[[], None]) -> None:
    execute()
    try:
        if (name := "benchfleet_probe") not in sys.modules:
            start = os.path.join(_FOLDER, "inside", "__init__.py")
            spec: Any = importlib.util.spec_from_file_location(name, start)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        importlib.import_module(name + ".recorder").attach(module.__name__, _FOLDER, _imports.importers)
    except Exception as error:
        sys.stderr.write(f"benchfleet: the probe can't follow this version of {module.__name__}: {error!r}\n")


_imports = ImportWatcher()
_imports.importers.update(dict.fromkeys(("torch", "jax", "keras"), _import_framework))
sys.meta_path.insert(0, _imports)

# This file hides any other of its name, such as the user's or the distribution's, so that is run now.
sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
_this = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this)
