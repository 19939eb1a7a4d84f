"""What a speed-up is, and how it finds the place in the script that its lines belong to."""

from __future__ import annotations

import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ..pytorch.models import Model, unwrapped

MOST_BLOCKS = 20
_NOT_THE_SCRIPT = ("torch", __name__.partition(".")[0])


class NotApplicable(Exception):
    """A speed-up can't change this. The message is the reason that users are given."""

    state = "not_applicable"


class AlreadyOn(NotApplicable):
    """The script has the speed-up by itself."""

    state = "already_on"


class Speedup:
    """One change to a running script. It is offered each model, or else each optimiser or loader."""

    subject = "model"
    why_unseen = "The steps call no module with weights, outside compiled code and `generate`."
    trainer_argument = ""
    """What does the same in the `TrainingArguments` of Transformers, where the script has no loop to edit."""

    def __init__(self) -> None:
        self.blocks: dict[str, str] = {}
        """The lines that keep it, in blocks by their place, or else by their text."""

    def check(self, subject: Any) -> None:
        """Raises NotApplicable unless the speed-up would change the subject. It changes nothing itself."""

    def apply(self, subject: Any) -> None:
        """Changes a subject that has passed `check`, and writes the lines that would do the same."""
        raise NotImplementedError

    def after_step(self, number: int) -> None:
        """Is called at each step's end once it is applied. Raises NotApplicable if it has had no effect."""

    def write(self, *blocks: str, place: str = "") -> None:
        """Adds these blocks of lines, or the Trainer's argument if a Trainer is running.

        A block for a `place` replaces the one that was written for it before.
        """
        if self.trainer_argument and is_in_trainer():
            blocks = (f"TrainingArguments(..., {self.trainer_argument})",)
        if len(self.blocks) < MOST_BLOCKS:
            self.blocks.update({place or block: block for block in blocks})


class CalledModel:
    """A model that the script is calling."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.layers = unwrapped(model.callee())
        self.module = self.layers[-1]
        """The script's own module, within any wrappers such as DDP's."""
        self.weights = list(self.module.parameters())
        self.device = self.weights[0].device if self.weights else torch.device("cpu")

    def require_gpu(self, least_capability: int = 0) -> None:
        """Raises NotApplicable unless the model is on a GPU of this generation or a later one."""
        if self.device.type != "cuda":
            raise NotApplicable("The model isn't on a GPU.")
        if torch.cuda.get_device_capability(self.device)[0] < least_capability:
            raise NotApplicable("The GPU is too old for it.")

    def require_whole(self) -> None:
        """Raises NotApplicable if a library divides the model or copies it to other GPUs as it runs."""
        if self.model.is_sharded:
            raise NotApplicable("FSDP or DeepSpeed holds the weights, and has its own settings.")
        if any(isinstance(m, torch.nn.DataParallel) and len(m.device_ids) > 1 for m in self.layers):
            raise NotApplicable("DataParallel copies the model in each step. Use DistributedDataParallel.")

    def names(self) -> list[str]:
        """Returns the script's names for the model where it is calling it, and last `model`."""
        frame = script_frame()
        variables = {**frame.f_globals, **frame.f_locals}
        owner = variables.pop("self", None)
        attributes = {**getattr(owner, "__dict__", {}), **getattr(owner, "_modules", {})}
        variables.update({f"self.{name}": value for name, value in attributes.items()})
        return [*(name for name, value in variables.items() if value is self.layers[0]), "model"]


def is_in_trainer() -> bool:
    """Returns whether the Trainer of Transformers is among the callers."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "transformers.trainer":
        frame = frame.f_back
    return frame is not None


def script_frame() -> FrameType:
    """Returns the innermost frame that is neither PyTorch's nor the probe's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_SCRIPT:
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    """Returns a frame's file and line, such as `train.py:93`."""
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
