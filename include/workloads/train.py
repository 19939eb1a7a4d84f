"""Train or run a built-in model, and report its progress as JSON lines. See docs/workloads.md."""

import sys

from trainer.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
