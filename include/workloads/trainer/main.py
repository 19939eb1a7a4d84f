"""Choose the framework's engine, and turn known failures into exit codes."""

import os
import sys

from trainer import flags
from trainer.errors import BadInputError, DivergedError
from trainer.loop import run
from trainer.options import Options


def launch(options: Options) -> None:
    # Frameworks are imported only here: a host needs just the one that it runs.
    if options.framework == "pytorch":
        from trainer.pytorch.launch import launch_replicas

        launch_replicas(options)
        return
    os.environ["KERAS_BACKEND"] = options.framework
    if options.framework == "jax":
        # Keras imports TensorFlow wherever it is installed, which would charge JAX seconds and joules.
        sys.modules["tensorflow"] = None  # type: ignore[assignment]
        from trainer.keras3.jax_engine import JaxEngine

        run(options, JaxEngine(options))
    else:
        from trainer.keras3.tensorflow_engine import TensorFlowEngine

        run(options, TensorFlowEngine(options))


def main(arguments: list[str]) -> int:
    try:
        launch(flags.parse(arguments))
    except BadInputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(f"error: this workload needs {error.name}, which {sys.executable} lacks", file=sys.stderr)
        return 2
    except DivergedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
