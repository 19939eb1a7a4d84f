"""What a pod's init container runs. It copies its own Python to where the job's container can run it.

The job's image may have no Python, and another C library or none. So the copy has its own libraries, and
the loader that goes with them. Its argument is the folder to copy to.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# What NVML and the host side's compiled libraries need besides.
_PRELOADED = "libc.so.6 libm.so.6 libdl.so.2 librt.so.1 libutil.so.1 libpthread.so.0 libgcc_s.so.1"
_UNUSED = ("site-packages", "test", "idlelib", "ensurepip", "*tkinter*", "_test*", "config-*", "*.opt-?.pyc")


def _copy_python(folder: Path) -> None:
    os.umask(0)  # The job's container may run as another user, and compiles into these folders.
    loader = re.search(r"/\S*/ld-(?!musl)[^/\s]*", Path("/proc/self/maps").read_text(errors="replace"))
    if sys.version_info < (3, 9) or not loader:
        sys.exit("init_image must have glibc, and Python 3.9 or later")
    standard = Path(os.__file__).parent
    copy = folder / standard.parent.name / standard.name
    unused = shutil.ignore_patterns(*_UNUSED)
    shutil.copytree(standard, copy, ignore=unused, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    for name in ("bin", "libraries"):
        (folder / name).mkdir(exist_ok=True)
    shutil.copy(loader[0], folder / "loader")
    shutil.copy(sys.executable, folder / "bin/python3")
    extensions = [standard / path.relative_to(copy) for path in copy.glob("lib-dynload/*.so")]
    env = {**os.environ, "LD_PRELOAD": _PRELOADED}
    for program in (Path(sys.executable).resolve(), *extensions):
        listed = subprocess.run([loader[0], "--list", program], env=env, capture_output=True, text=True)
        for name, path in re.findall(r"(\S+) => (/\S+)", listed.stdout):
            if not (library := folder / "libraries" / Path(name).name).exists():
                shutil.copy(path, library)
    for parent, _, _ in os.walk(folder):
        Path(parent).chmod(0o777)


if __name__ == "__main__":
    _copy_python(Path(sys.argv[1]))
