"""A job as a suite's author writes it, and the conditions that it runs under."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Union

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    WithJsonSchema,
    model_validator,
)
from typing_extensions import Self

from benchfleet.schema.metrics import METRICS, MOST_OWN_METRICS, NAME_RULE, Better, is_own_name
from benchfleet.suite.base import (
    Arguments,
    Command,
    Config,
    Count,
    Identifier,
    Placeholder,
    PositiveCount,
    Scalar,
    Text,
)
from benchfleet.suite.variables import BatchRule, DeclaredVariable, Derived, in_order_of_need

# MERGED conditions:
# The conditions that a suite asks its trials to run under.


class GpuClocks(Config):
    memory: PositiveCount
    graphics: PositiveCount


class Tuning(Config):
    """Set for each trial where the host's fleet entry allows it, and put back afterwards."""

    cpu_governor: str | None = Field(None, pattern=r"^[a-z_-]+$")
    turbo: bool | None = None
    gpu_persistence: bool | None = None
    gpu_clocks_mhz: GpuClocks | None = None
    gpu_power_limit_w: PositiveFloat | None = None


class Cooldown(Config):
    """Rests count from the previous job's exit."""

    min_s: NonNegativeFloat = 0
    max_s: NonNegativeFloat = 300
    fixed_s: NonNegativeFloat | None = None
    """Rest exactly this long, whatever the sensors say."""
    temp_margin_c: NonNegativeFloat = 3
    power_margin_pct: NonNegativeFloat = 15

    @model_validator(mode="after")
    def _min_is_not_above_max(self) -> Self:
        if self.min_s > self.max_s:
            raise ValueError(f"min_s is above max_s ({self.max_s:g}); raise max_s")
        return self


class Sampling(Config):
    power_interval_s: float = Field(0.1, ge=0.01, le=10)
    health_interval_s: float = Field(1.0, ge=0.05, le=600)
    """Temperature, utilisation, memory, clocks, throttling and processes."""
    counter_interval_s: float = Field(10.0, ge=0.1, le=600)
    """The GPU's energy counter, which is also read at the edges of the job and its phases."""
    host_interval_s: float = Field(1.0, ge=0.05, le=30)
    """CPU, memory, swap, disk, network and RAPL, whose counter can wrap within minutes."""
    margin_before_s: NonNegativeFloat = 0
    margin_after_s: NonNegativeFloat = 0


class Probe(Config):
    """When to stop a job whose steps are timed, and what the probe couldn't make out for itself."""

    stop_after_steps: int | None = Field(None, ge=3)
    stop_within_pct: PositiveFloat | None = None
    samples_per_step: PositiveFloat | None = None
    tokens_per_step: PositiveFloat | None = None
    flops_per_step: PositiveFloat | None = None
    """All three are for the whole job."""
    peak_flops_per_s: PositiveFloat | None = None
    """Of one GPU."""


class Requirements(Config):
    free_disk_gb: NonNegativeFloat = 0
    gpu_count: Count = 0
    min_driver: Text | None = Field(None, pattern=r"^\d+(\.\d+)*$")


class DeclaredMetric(Config):
    """One that a job prints, or a column of `results`. Either is then watched every night."""

    better: Better | None = None
    """Without it, a move is neither better nor worse, and a gate allows none past its threshold."""
    unit: Annotated[Text, Field(min_length=1, max_length=32)] | None = None
    """Values in another unit have another history."""


def _declarable(metrics: dict[str, DeclaredMetric]) -> dict[str, DeclaredMetric]:
    if len(metrics) > MOST_OWN_METRICS:
        raise ValueError(f"{len(metrics):,} are declared, and the limit is {MOST_OWN_METRICS}")
    for name, declared in metrics.items():
        if not is_own_name(name):
            raise ValueError(f"{name[:80]!r} can't be used: {NAME_RULE}")
        if not (declared.unit or "").isprintable():
            raise ValueError(f"the unit of {name} has a character that can't be printed")
        column = METRICS.get(name)
        if column and column.better and declared.better not in (None, column.better):
            raise ValueError(f"{name} is a column of results, where {column.better} is better; rename yours")
    return metrics


class UntilPrecise(Config):
    """Repeat a case until its mean is known well enough."""

    min: int = Field(3, ge=2)
    max: PositiveCount
    precision_pct: PositiveFloat
    """The half-width of the 95% interval, as a share of the mean."""
    metric: Annotated[str, WithJsonSchema({"anyOf": [{"enum": list(METRICS)}, {"type": "string"}]})] = (
        "duration_s"
    )
    """A column of `results`, or one of the suite's `metrics`."""

    @model_validator(mode="after")
    def _min_is_not_above_max(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max; raise max")
        return self


class Conditions(Config):
    """Keys of a suite, and of a trial in a hand-written DAG."""

    tuning: Tuning = Tuning()
    cooldown: Cooldown = Cooldown()
    requires: Requirements = Requirements()
    wait_for_gpus_s: NonNegativeFloat = 600
    """How long a trial waits for someone else to leave its GPUs before it is skipped."""
    metrics: Annotated[dict[str, DeclaredMetric], AfterValidator(_declarable)] = {}


# MERGED job:
# A job, as a suite's author writes it. Text fields take placeholders.

GpuRequest = Union[Count, list[Count], None]
ParserName = Literal[
    "jsonl",
    "tf_cnn_benchmarks",
    "keras",
    "tf_official",
    "dllogger",
    "mlperf",
    "regex",
    "huggingface",
    "lightning",
    "megatron",
    "torchtitan",
    "deepspeed",
    "nccl_tests",
    "auto",
]
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSW(OR)?D|CREDENTIALS?|APIKEY|WEBHOOK|(?<![a-z])(KEY|PASS|AUTH|PAT|DSN))(?![a-z])",
    re.I,
)
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
Match = Annotated[dict[Identifier, Union[Scalar, list[Scalar]]], Field(min_length=1)]


def looks_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def _env_names(env: Any) -> Any:
    for name in env if isinstance(env, dict) else ():
        if not str(name).isidentifier():  # Not quoted: `{TOKEN=abc}` is one name to YAML.
            raise ValueError("a name has more than letters, digits and '_'; write each as `NAME: value`")
        if name in VISIBILITY_VARIABLES:
            raise ValueError(f"{name} would run the job on GPUs that aren't measured; use `gpus`")
    return env


def _not_a_word(gpus: Any) -> Any:
    if gpus in ("none", "all"):
        raise ValueError(
            f"only `measure --gpus` takes {gpus!r}; "
            "write 0 for no GPU, [0] for the first, or no `gpus` for all"
        )
    return gpus


class ParserChoice(Config):
    name: ParserName = "jsonl"
    file: Text | None = None
    """Read this file once the job has ended, in place of its output."""
    pattern: str | None = None
    """For `regex`: named groups, such as `(?P<throughput>[0-9.]+)`, become what the job reports."""
    throughput_unit: Text | None = None
    """For output that doesn't state its unit."""

    @model_validator(mode="after")
    def _pattern_goes_with_regex(self) -> Self:
        if (self.name == "regex") != (self.pattern is not None):
            raise ValueError("a pattern and `name: regex` go together; give both or neither")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
        return self


class Container(Config):
    image: Text
    """The placeholder of an image resource, or the name of an image to pull. Apptainer also takes a file."""
    engine: Literal["docker", "apptainer"] = "docker"
    mounts: Arguments = []
    """`HOST:CONTAINER` or `HOST:CONTAINER:ro`. The trial's folder is mounted at its own path."""
    workdir: Text | None = None
    entrypoint: Arguments | None = None
    user: Text | None = None
    shm_size: Text | None = None
    memory: Text | None = None
    ipc: Text | None = None
    network: Text | None = None
    ulimits: dict[str, int] = {}
    init: bool = False
    runtime: Text | None = None
    tty: bool = False

    @model_validator(mode="after")
    def _keys_fit_the_engine(self) -> Self:
        given = self.model_dump(
            exclude_defaults=True, exclude={"image", "engine", "mounts", "workdir", "entrypoint"}
        )
        if self.engine == "apptainer" and given:
            raise ValueError(
                f"only Docker takes {', '.join(given)}; remove that, since Apptainer runs a job as the "
                "worker's user, with the host's network, shared memory and limits"
            )
        return self


class Wrapper(Config):
    """A program that runs the job, such as a tracer. `strace` and `bpftrace` need no command."""

    command: Arguments = []
    """Put before the job's command."""
    root: bool = False
    paths: Arguments = []
    """For `strace`: summarise only the files under these folders."""


class Job(Config):
    name: Annotated[Text, Field(min_length=1)]
    command: Command
    was: list[Text] = []
    """Its former names, whose histories it continues."""
    if_installed: bool = False
    """For a built-in workload: leave the job out where its framework is missing, and run the rest."""

    # Each of these labels defaults to the case's value of the same name.
    model: Text | None = None
    framework: Text | None = None
    mode: Text | None = None
    """`train` or `inference`."""
    precision: Text | None = None
    batch_size: PositiveCount | Placeholder | BatchRule | None = None
    """Per GPU."""
    global_batch_size: PositiveCount | Placeholder | None = None
    wrapper: Text | None = None
    target_accuracy: float | Placeholder | None = None

    matrix: dict[Identifier, Annotated[list[Scalar], Field(min_length=1)] | Placeholder] = {}
    exclude: list[Match] = []
    """Cases to leave out: those whose matrix values and variables match every key of an entry."""
    only: Match | None = None
    """Leaves out the cases that don't match every key."""
    variables: dict[Identifier, DeclaredVariable] = {}
    derived: dict[Identifier, Derived] = {}

    gpus: Annotated[Union[GpuRequest, Placeholder], BeforeValidator(_not_a_word)] = None
    """A count, where 0 is no GPU, or a list of indexes. By default `gpu_count`, or else all the host's."""
    nodes: PositiveCount | Placeholder = 1
    """The command is started once on each of this many machines. `gpus` is for each."""
    env: Annotated[dict[Identifier, Text], BeforeValidator(_env_names)] = {}
    secrets: list[str] = []
    """Names in the environment whose values are masked, besides those that look like secrets. A container
    gets these from the worker's environment."""
    workdir: Text = "."
    """Relative to the suite's file."""
    timeout_s: PositiveFloat | Placeholder | None = None
    sampling: dict[str, float | Placeholder] = {}
    """Keys that differ from the suite's."""
    probe: bool | dict[str, float | Placeholder] = False
    """Times the steps of a PyTorch, JAX or Keras script. Keys such as `stop_after_steps` also stop it."""
    cooldown: dict[str, float | Placeholder] = {}
    """Keys that differ from the suite's. Only variables can be placeholders here."""
    tuning: Tuning | None = None
    """In place of the suite's."""
    before: list[Command] = []
    after: list[Command] = []
    keep: Arguments = []
    """Patterns of the job's own files to keep, relative to `{trial_dir}`."""
    keep_limit_mb: PositiveFloat = 100
    output_limit_mb: PositiveFloat = 64
    data: Arguments = []
    """Files and folders to evict from the page cache where the whole cache may not be dropped."""
    needs: list[Identifier] = []
    """Resources to make first, besides those that the job names in placeholders."""
    container: Container | None = None
    parser: Annotated[
        ParserChoice,
        BeforeValidator(
            lambda block: {"name": block} if isinstance(block, str) else block,
            json_schema_input_type=Union[ParserChoice, ParserName],
        ),
    ] = ParserChoice()

    @cached_property
    def derived_order(self) -> list[str]:
        return in_order_of_need(self.derived)

    def is_secret(self, env_name: str) -> bool:
        return env_name in self.secrets or looks_secret(env_name)
