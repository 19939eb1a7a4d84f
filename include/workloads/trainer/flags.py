"""The command line, checked before any framework is imported."""

import argparse
import math
import os
from pathlib import Path

from trainer.catalogue import MODELS
from trainer.errors import BadInputError
from trainer.options import Options

SMALL_BATCH_SIZE = 8
MAX_DEFAULT_EVAL_BATCH_SIZE = 256


def count(text: str) -> int:
    """Returns a flag's whole number of 0 or more."""
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def positive_count(text: str) -> int:
    """Returns a flag's whole number of 1 or more."""
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def positive_counts(text: str) -> tuple[int, ...]:
    """Returns a flag's whole numbers of 1 or more, which commas separate."""
    return tuple(positive_count(part) for part in text.split(",") if part.strip())


def rate(text: str) -> float:
    """Returns a flag's finite number of 0 or more."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def fraction(text: str) -> float:
    """Returns a flag's number above 0 and at most 1."""
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of train.py's flags."""
    parser = argparse.ArgumentParser(description="Train or run a built-in model.", allow_abbrev=False)
    add = parser.add_argument
    add("--framework", required=True, choices=["pytorch", "jax", "tensorflow"])
    add("--model", required=True, choices=list(MODELS))
    add("--mode", default="train", choices=["train", "inference"])
    add("--precision", default="fp32", choices=["fp32", "tf32", "fp16", "bf16"], help="16 bits: mixed")
    add("--compile", action="store_true", help="torch.compile, for the llm models")
    add("--small", action="store_true", help="a reduced input or width, for a CPU")
    add("--seed", type=count, default=0)
    add("--gpus", type=count, default=0, help="on each node; 0 runs on the CPU")
    add("--cpu-replicas", type=positive_count, default=1, help="data parallelism without GPUs")
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument("--batch-size", type=positive_count, help="per GPU")
    batch.add_argument("--global-batch-size", type=positive_count, help="on all GPUs together")
    add("--eval-batch-size", type=positive_count, help="per GPU")
    add("--data", default="synthetic", help="synthetic, digits, generated or a path")
    add("--data-fraction", type=fraction, default=1.0, help="the share of real data to use")
    add("--distortions", action="store_true", help="random crops, flips and colours for image files")
    add("--workers", type=positive_count, default=8, help="processes that decode image files, per GPU")
    add("--epochs", type=positive_count, default=1)
    add("--steps", type=positive_count, help="per epoch; one pass over real data by default")
    add("--warmup-steps", type=count, default=5, help="untimed, and undone before training")
    add("--optimizer", choices=["sgd", "momentum", "adam"])
    add("--learning-rate", type=rate)
    add("--weight-decay", type=rate, default=0.0)
    add("--lr-warmup-steps", type=count, default=0, help="steps over which the learning rate rises")
    add("--lr-decay-epochs", type=positive_counts, default=(), help="after each, the rate falls tenfold")
    add("--lr-decay-steps", type=positive_counts, default=(), help="the same, in steps across epochs")
    add("--target-accuracy", type=fraction, help="stop at the first evaluation that reaches this")
    add("--eval-steps", type=positive_counts, default=(), help="such as 100,200, counted across epochs")
    add("--eval-epochs", type=positive_counts, default=(), help="such as 45,50")
    add("--no-eval", action="store_true")
    add("--mlperf-log", type=Path, help="write :::MLLOG lines to this file")
    add("--weights", type=Path, help="start from a file that --save-weights wrote")
    add("--backbone-weights", type=Path, help="torchvision's weights of a detector's VGG-16 or ResNet")
    add("--save-weights", type=Path)
    return parser


def under_torchrun() -> bool:
    """Whether torchrun started several copies of this program. A lone one can start its own replicas."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def count_replicas(framework: str, node_replicas: int) -> int:
    """Returns the number of copies of the model on all nodes together."""
    if not under_torchrun():
        return node_replicas
    if framework != "pytorch":
        raise BadInputError("torchrun needs --framework pytorch")
    if (started := int(os.environ["LOCAL_WORLD_SIZE"])) != node_replicas:
        raise BadInputError(
            f"torchrun's --nproc-per-node is {started}, but --gpus or --cpu-replicas is {node_replicas}: "
            "give both the same number"
        )
    return int(os.environ["WORLD_SIZE"])


def parse(arguments: list[str]) -> Options:
    """Returns the checked options of a command line, with the model's defaults filled in."""
    given = vars(build_parser().parse_args(arguments))
    spec = MODELS[given["model"]]
    replicas = count_replicas(given["framework"], given["gpus"] or given["cpu_replicas"])
    if global_batch_size := given.pop("global_batch_size"):
        if global_batch_size % replicas:
            raise BadInputError(
                f"--global-batch-size {global_batch_size} doesn't divide among {replicas} GPUs"
            )
        given["batch_size"] = global_batch_size // replicas
    batch_size = given["batch_size"] or (SMALL_BATCH_SIZE if given["small"] else spec.batch_size)
    defaults = {
        "batch_size": batch_size,
        "eval_batch_size": min(batch_size, MAX_DEFAULT_EVAL_BATCH_SIZE),
        "optimizer": spec.optimizer,
        "learning_rate": spec.learning_rate,
    }
    given.update({name: value for name, value in defaults.items() if given[name] is None})
    options = Options(**given, replicas=replicas)
    check_combination(options)
    check_paths(options)
    return options


def check_combination(options: Options) -> None:
    """Refuse what would be ignored: the result would carry a label that it didn't earn."""
    family, model = options.spec.family, options.model
    in_keras = options.framework != "pytorch"
    keras_models = ", ".join(name for name, spec in MODELS.items() if spec.in_keras)
    has_target = options.target_accuracy is not None
    asks_evaluation = has_target or bool(options.eval_steps or options.eval_epochs)
    image_files = family in ("images", "detection") and options.data_in_files
    conflicts = {
        f"{model} needs --framework pytorch; {options.framework} has {keras_models}": (
            in_keras and not options.spec.in_keras
        ),
        "--precision tf32 needs --gpus": options.precision == "tf32" and not options.gpus,
        f"--compile suits the llm models, not {model}": options.compile and not options.decoder,
        "--compile needs --warmup-steps of 1 or more, or compiling would be timed": (
            options.compile and not options.warmup_steps
        ),
        "--cpu-replicas needs --gpus 0": options.gpus > 0 and options.cpu_replicas > 1,
        "--seed must be below 2**31": options.seed >= 2**31,
        f"--data digits suits image classifiers, not {model}": options.data == "digits"
        and family != "images",
        f"--data generated suits detectors, not {model}": options.data == "generated"
        and family != "detection",
        "--distortions needs image files: give --data PATH": options.distortions and not image_files,
        "--data-fraction needs real data": options.data_fraction < 1 and options.synthetic,
        "--target-accuracy, --eval-steps and --eval-epochs need --mode train, without --no-eval": (
            asks_evaluation and (options.no_eval or not options.training)
        ),
        "--mlperf-log needs --target-accuracy, which decides whether the run succeeded": (
            options.mlperf_log is not None and not has_target
        ),
        "--backbone-weights is for detectors in PyTorch, without --small": (
            options.backbone_weights is not None and (family != "detection" or in_keras or options.small)
        ),
        "Keras needs the name given to --save-weights to end in .weights.h5": (
            in_keras and not str(options.save_weights or ".weights.h5").endswith(".weights.h5")
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise BadInputError(message)


def check_paths(options: Options) -> None:
    """Raises if a file to read is missing, or one to write has no folder."""
    if options.data_in_files and not (options.data and Path(options.data).exists()):
        raise BadInputError(
            f"--data {options.data!r} is not synthetic, digits, generated or a path that exists"
        )
    for source in (options.weights, options.backbone_weights):
        if source and not source.is_file():
            raise BadInputError(f"there is no weights file {source}")
    for output in (options.mlperf_log, options.save_weights):
        if output and (output.is_dir() or not output.parent.is_dir()):
            raise BadInputError(f"can't write {output}: name a file in a folder that exists")
