"""When to evaluate, and the learning rate of each step. Steps count from 1, across epochs."""

from trainer.errors import BadInputError
from trainer.options import Options

SYNTHETIC_STEPS = 100
SMALL_SYNTHETIC_STEPS = 10


class Schedule:
    """A run's steps, with the learning rate of each and those that an evaluation follows."""

    def __init__(self, options: Options, train_examples: int) -> None:
        self._options = options
        if train_examples < options.global_batch_size:
            raise BadInputError(
                f"{options.data} gives {train_examples} training examples, "
                f"fewer than one batch of {options.global_batch_size}"
            )
        default_steps = train_examples // options.global_batch_size
        if options.synthetic:
            default_steps = SMALL_SYNTHETIC_STEPS if options.small else SYNTHETIC_STEPS
        self.epoch_steps = options.steps or default_steps
        self.total_steps = self.epoch_steps * options.epochs
        self.evaluations = self._evaluation_steps()

    def _evaluation_steps(self) -> set[int]:
        options = self._options
        if not options.evaluates:
            return set()
        if not options.training:
            return {self.total_steps}
        asked = {*options.eval_steps, *(epoch * self.epoch_steps for epoch in options.eval_epochs)}
        if asked and min(asked) > self.total_steps:
            raise BadInputError(
                f"the first evaluation is at step {min(asked)}, but the run ends at step {self.total_steps}"
            )
        if asked and options.target_accuracy is not None:
            asked.add(self.total_steps)  # or the steps after the last evaluation could never reach the target
        return asked or {epoch * self.epoch_steps for epoch in range(1, options.epochs + 1)}

    def stretches(self, epoch: int) -> list[range]:
        """An epoch's steps, cut after each evaluation."""
        before, last = (epoch - 1) * self.epoch_steps, epoch * self.epoch_steps
        ends = sorted({last, *(step for step in self.evaluations if before < step < last)})
        return [range(start + 1, end + 1) for start, end in zip([before, *ends], ends, strict=False)]

    def learning_rate(self, step: int) -> float:
        """Returns a step's learning rate, which rises linearly and then falls tenfold at each decay."""
        options = self._options
        decay_steps = (
            *options.lr_decay_steps,
            *(epoch * self.epoch_steps for epoch in options.lr_decay_epochs),
        )
        decays = sum(step > decay_step for decay_step in decay_steps)
        return options.learning_rate * min(1, step / max(options.lr_warmup_steps, 1)) * 0.1**decays
