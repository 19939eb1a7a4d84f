"""The command line of a file of JAX or Keras scripts: `python FILE NAME...` prints what each saw, as JSON.

One script runs in this process, so that its exit is a real one. Several run in turn, each in a fork.
"""

import json
import sys
from multiprocessing import get_context

told = {}
_SCRIPTS = {}


def script(function):
    _SCRIPTS[function.__name__] = function
    return function


def _run(name):
    try:
        _SCRIPTS[name]()
    finally:
        print(json.dumps(told), flush=True)


def main():
    if len(names := sys.argv[1:]) == 1:
        sys.exit(_run(*names))
    for name in names:
        (child := get_context("fork").Process(target=_run, args=[name])).start()
        child.join()
        if child.exitcode:
            sys.exit(f"{name} ended with {child.exitcode}")
