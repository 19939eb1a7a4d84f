"""What one run was asked to do."""

from dataclasses import dataclass
from pathlib import Path

from trainer.catalogue import MODELS, ModelSpec
from trainer.presets import PRESETS, SMALL_SSD, SSD300, DecoderShape, SsdShape

BUILT_IN_DATA = ("synthetic", "digits", "generated")


@dataclass(frozen=True)
class Options:
    """The flags of one run, with the model's defaults filled in."""

    framework: str
    model: str
    mode: str
    precision: str
    compile: bool
    small: bool
    seed: int
    gpus: int
    cpu_replicas: int
    replicas: int  # on all nodes together
    batch_size: int
    eval_batch_size: int
    data: str
    data_fraction: float
    distortions: bool
    workers: int
    epochs: int
    steps: int | None
    warmup_steps: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    lr_warmup_steps: int
    lr_decay_epochs: tuple[int, ...]
    lr_decay_steps: tuple[int, ...]
    target_accuracy: float | None
    eval_steps: tuple[int, ...]
    eval_epochs: tuple[int, ...]
    no_eval: bool
    mlperf_log: Path | None
    weights: Path | None
    backbone_weights: Path | None
    save_weights: Path | None

    @property
    def spec(self) -> ModelSpec:
        return MODELS[self.model]

    @property
    def decoder(self) -> DecoderShape | None:
        return PRESETS["llm-tiny"] if self.small and self.model in PRESETS else PRESETS.get(self.model)

    @property
    def ssd(self) -> SsdShape | None:
        return (SMALL_SSD if self.small else SSD300) if self.model == "ssd300-resnet34" else None

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.replicas

    @property
    def synthetic(self) -> bool:
        return self.data == "synthetic"

    @property
    def data_in_files(self) -> bool:
        return self.data not in BUILT_IN_DATA

    @property
    def training(self) -> bool:
        return self.mode == "train"

    @property
    def image_shape(self) -> tuple[int, int, int]:
        spec = self.spec
        if self.small:
            return spec.small_image_px, spec.small_image_px, spec.image_shape[2]
        return spec.image_shape

    @property
    def evaluates(self) -> bool:
        """Accuracy on made-up data or of untrained weights means nothing, so it has to be asked for."""
        if self.eval_steps or self.eval_epochs or self.target_accuracy is not None:
            return True
        return not (self.no_eval or self.synthetic) and (self.training or self.weights is not None)
