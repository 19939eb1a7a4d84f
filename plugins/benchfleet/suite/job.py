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

from benchfleet.errors import suggest
from benchfleet.schema.event import WorkOf
from benchfleet.schema.metrics import METRICS, MOST_OWN_METRICS, NAME_RULE, Better, is_own_name
from benchfleet.schema.speedups import SPEEDUPS, SpeedupName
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
    text_as,
)
from benchfleet.suite.variables import BatchRule, DeclaredVariable, Derived, dependency_order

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


class GpuClocks(Config):
    """The clock speeds at which to hold each GPU."""

    memory: PositiveCount
    """The memory clock, in MHz."""
    graphics: PositiveCount
    """The graphics clock, in MHz."""


class Tuning(Config):
    """Settings of the host that are made for each trial, where its fleet entry allows, and put back after."""

    cpu_governor: str | None = Field(None, pattern=r"^[a-z_-]+$")
    """The CPUs' frequency governor, such as `performance`."""
    turbo: bool | None = None
    """Turns the CPU's turbo on or off."""
    gpu_persistence: bool | None = None
    """NVIDIA's persistence mode."""
    gpu_clocks_mhz: GpuClocks | None = None
    """Application clocks, or locked clocks where the driver has none."""
    gpu_power_limit_w: PositiveFloat | None = None
    """The power limit of each GPU."""


class Cooldown(Config):
    """The rest before a trial, which counts from the previous job's exit."""

    min_s: NonNegativeFloat = 0
    """The shortest rest."""
    max_s: NonNegativeFloat = 300
    """The longest rest."""
    fixed_s: NonNegativeFloat | None = None
    """Rest exactly this long, whatever the sensors say."""
    temp_margin_c: NonNegativeFloat = 3
    """The rest can end once the GPUs are this near to their idle temperature."""
    power_margin_pct: NonNegativeFloat = 15
    """The rest can end once the GPUs are this near to their idle power."""

    @model_validator(mode="after")
    def _min_is_not_above_max(self) -> Self:
        if self.min_s > self.max_s:
            raise ValueError(f"min_s is above max_s ({self.max_s:g}); raise max_s")
        return self


class Sampling(Config):
    """How often the sensors are read, and for how long around the job."""

    power_interval_s: float = Field(0.1, ge=0.01, le=10)
    """Between readings of GPU power."""
    health_interval_s: float = Field(1.0, ge=0.05, le=600)
    """Between readings of GPU temperature, utilisation, memory, clocks, throttling and processes."""
    counter_interval_s: float = Field(10.0, ge=0.1, le=600)
    """Between readings of the GPU's energy counter. It is also read as each phase starts and ends."""
    host_interval_s: float = Field(1.0, ge=0.05, le=30)
    """Between readings of CPU, memory, swap, disk, network and RAPL, whose counter can wrap in minutes."""
    margin_before_s: NonNegativeFloat = 0
    """How long to sample before the job."""
    margin_after_s: NonNegativeFloat = 0
    """How long to sample after the job."""


def speedups_in(names: Any) -> list[SpeedupName]:
    """Returns the speed-ups in a text that joins them by commas, or in lists of such, in one fixed order."""
    given: set[str]
    if isinstance(names, (list, tuple)):
        given = {name for item in names for name in speedups_in(item)}
    else:
        given = {name.strip() for name in str(names or "").split(",")} - {"", "none"}
    for name in sorted(given.difference(SPEEDUPS)):
        raise ValueError(f"unknown speed-up {name!r}; {suggest(name, SPEEDUPS)}")
    return [name for name in SPEEDUPS if name in given]


def _apply_as_list(probe: Any) -> Any:
    is_text = isinstance(probe, dict) and isinstance(probe.get("apply"), str)
    return probe | {"apply": [probe["apply"]]} if is_text else probe


class Probe(Config):
    """The probe's options: when to stop the job, speed-ups, and figures that it can't work out itself."""

    stop_after_steps: int | None = Field(None, ge=3)
    """End the job after this many steps, at least 3."""
    stop_within_pct: PositiveFloat | None = None
    """End the job once its mean step time is known this well, at 95% confidence."""
    stop_after_s: PositiveFloat | None = None
    """With `stop_within_pct`, end the job after this long in steady steps at most. By default 600."""
    samples_per_step: PositiveFloat | None = None
    """The samples in a step of the whole job."""
    tokens_per_step: PositiveFloat | None = None
    """The tokens in a step of the whole job."""
    flops_per_step: PositiveFloat | None = None
    """The floating-point operations in a step of the whole job."""
    peak_flops_per_s: PositiveFloat | None = None
    """One GPU's peak, for a card that benchfleet doesn't know."""
    apply: Annotated[
        Union[list[SpeedupName], None], BeforeValidator(lambda names: speedups_in(names) or None)
    ] = None
    """Speed-ups for a PyTorch script, whose files stay as they are. They make the job another case."""


class Requirements(Config):
    """What a host must have to run a trial."""

    free_disk_gb: NonNegativeFloat = 0
    """The least free disk space."""
    gpu_count: Count = 0
    """The fewest GPUs."""
    min_driver: Text | None = Field(None, pattern=r"^\d+(\.\d+)*$")
    """The oldest version of the GPU driver."""


class DeclaredMetric(Config):
    """A metric that a job prints, or a column of `results`, to be watched every night."""

    better: Better | None = None
    """Which way is better. With none, a move either way past its threshold fails a gate."""
    unit: Annotated[Text, Field(min_length=1, max_length=32)] | None = None
    """Shown beside its values. Another unit starts another history."""


def _check_declared_metrics(metrics: dict[str, DeclaredMetric]) -> dict[str, DeclaredMetric]:
    if len(metrics) > MOST_OWN_METRICS:
        raise ValueError(f"{len(metrics):,} are declared, and the limit is {MOST_OWN_METRICS}")
    for name, declared in metrics.items():
        if not is_own_name(name):
            raise ValueError(f"{name[:80]!r} can't be used: {NAME_RULE}")
        if not (declared.unit or "").isprintable():
            raise ValueError(f"the unit of {name} has a character that can't be printed")
        built_in = METRICS.get(name)
        if built_in and built_in.better and declared.better not in (None, built_in.better):
            raise ValueError(
                f"{name} is a column of results, where {built_in.better} is better; rename yours"
            )
    return metrics


class UntilPrecise(Config):
    """A rule that repeats a case until its mean is known well enough."""

    min: int = Field(3, ge=2)
    """The fewest trials."""
    max: PositiveCount
    """The most trials."""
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
    """The keys that a suite shares with a trial in a hand-written DAG."""

    tuning: Tuning = Tuning()
    """Settings of the host for each trial. Where the host doesn't allow one, the trial is `suspect`."""
    cooldown: Cooldown = Cooldown()
    """The rest before each trial."""
    requires: Requirements = Requirements()
    """What a host must have. A trial fails on a host with less."""
    wait_for_gpus_s: NonNegativeFloat = 600
    """How long a trial waits for someone else to leave its GPUs before it is skipped."""
    metrics: Annotated[dict[str, DeclaredMetric], AfterValidator(_check_declared_metrics)] = {}
    """The jobs' own metrics, and columns of `results`, to compare and alert on."""


def looks_secret(name: str) -> bool:
    """Returns whether a variable's name suggests a token, a password or a key."""
    return _SECRET_NAME.search(name) is not None


def _check_env_names(env: Any) -> Any:
    for name in env if isinstance(env, dict) else ():
        if not str(name).isidentifier():  # Not quoted: `{TOKEN=abc}` is one name to YAML.
            raise ValueError("a name has more than letters, digits and '_'; write each as `NAME: value`")
        if name in VISIBILITY_VARIABLES:
            raise ValueError(f"{name} would run the job on GPUs that aren't measured; use `gpus`")
    return env


def _refuse_gpu_words(gpus: Any) -> Any:
    if gpus in ("none", "all"):
        raise ValueError(
            f"only `measure --gpus` takes {gpus!r}; "
            "write 0 for no GPU, [0] for the first, or no `gpus` for all"
        )
    return gpus


class ParserChoice(Config):
    """The parser that reads a job's output, and its options."""

    name: ParserName = "jsonl"
    """The format of the output."""
    file: Text | None = None
    """Read this file once the job has ended, in place of its output."""
    pattern: str | None = None
    """For `regex`: named groups, such as `(?P<throughput>[0-9.]+)`, become what the job reports."""
    throughput_unit: Text | None = None
    """For output that doesn't state its unit."""
    work_of: WorkOf | None = None
    """For `jsonl` and `regex`: each process that reports gives its `rank`'s work, or the whole `job`'s."""

    @model_validator(mode="after")
    def _work_of_is_for_own_formats(self) -> Self:
        if self.work_of and self.name not in ("jsonl", "regex"):
            raise ValueError(f"only jsonl and regex take work_of; {self.name} knows whose work its log has")
        return self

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
    """The image that a job runs in, and how."""

    image: Text
    """The placeholder of an image resource, or the name of an image to pull. Apptainer also takes a file."""
    engine: Annotated[
        Literal["docker", "apptainer", "singularity"],
        AfterValidator(lambda name: "apptainer" if name == "singularity" else name),
    ] = "docker"
    """What runs the image. The last two are one: a host uses whichever it has. On Kubernetes the pod does."""
    mounts: Arguments = []
    """`HOST:CONTAINER` or `HOST:CONTAINER:ro`. The trial's folder is mounted at its own path."""
    workdir: Text | None = None
    """As `docker run --workdir`."""
    entrypoint: Arguments | None = None
    """In place of the image's own. The job's command follows it."""
    user: Text | None = None
    """As `docker run --user`. That user must be able to write to the trial's folder."""
    shm_size: Text | None = None
    """As `docker run --shm-size`."""
    memory: Text | None = None
    """A limit with no swap. A job that is killed for it is `out_of_memory`."""
    ipc: Text | None = None
    """As `docker run --ipc`."""
    network: Text | None = None
    """As `docker run --network`."""
    ulimits: dict[str, int] = {}
    """Each number is both the soft and the hard limit, and -1 is unlimited."""
    init: bool = False
    """As `docker run --init`."""
    runtime: Text | None = None
    """As `docker run --runtime`."""
    tty: bool = False
    """Gives the job a terminal, for programs that would buffer their output. It merges the two streams."""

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
    """Run it as root. The host's `allow` must have `root_wrappers`."""
    paths: Arguments = []
    """For `strace`: summarise only the files under these folders."""


class Job(Config):
    """A command to measure, with the matrix of values to run it for. Its text fields take placeholders."""

    name: Annotated[Text, Field(min_length=1)]
    """Any text. Another name starts another history, unless `was` has the old one."""
    command: Command
    """A list of arguments. No shell reads it."""
    was: list[Text] = []
    """Its former names, whose histories it continues."""
    if_installed: bool = False
    """For a built-in workload: leave the job out where its framework is missing, and run the rest."""

    model: Text | None = None
    """A label, stored in `results`. By default the case's value of this name."""
    framework: Text | None = None
    """A label, stored in `results`. By default the case's value of this name."""
    mode: Text | None = None
    """`train` or `inference`, which tells the probe what a step is. By default the case's value of this name.
    """
    precision: Text | None = None
    """A label, stored in `results`. By default the case's value of this name."""
    batch_size: PositiveCount | Placeholder | BatchRule | None = None
    """Per GPU: a number, or a rule that the host works out. By default the case's value of this name."""
    global_batch_size: PositiveCount | Placeholder | None = None
    """On all GPUs together, and stored per GPU. By default the case's value of this name."""
    wrapper: Text | None = None
    """`none`, `strace`, `bpftrace` or one of the suite's. By default the case's value of this name."""
    target_accuracy: float | Placeholder | None = None
    """The time and energy to reach it are recorded. By default the case's value of this name."""
    may_diverge: bool = False
    """A last loss that is NaN or infinite doesn't reject the trial, as where only speed on noise matters."""

    matrix: dict[Identifier, Annotated[list[Scalar], Field(min_length=1)] | Placeholder] = {}
    """Axes, each a list of values or the placeholder of a list variable. Each combination is a case."""
    exclude: list[Match] = []
    """Cases to leave out: those whose matrix values and variables match every key of an entry."""
    only: Match | None = None
    """Leaves out the cases that don't match every key."""
    variables: dict[Identifier, DeclaredVariable] = {}
    """The job's own variables, or its own defaults for the suite's."""
    derived: dict[Identifier, Derived] = {}
    """Values and lists of arguments that follow from the case's other values."""

    gpus: Annotated[Union[GpuRequest, Placeholder], BeforeValidator(_refuse_gpu_words)] = None
    """A count, where 0 is no GPU, or a list of indexes. By default `gpu_count`, or else all the host's."""
    nodes: PositiveCount | Placeholder = 1
    """The command is started once on each of this many machines. `gpus` is for each."""
    env: Annotated[dict[Identifier, Text], BeforeValidator(_check_env_names)] = {}
    """Added to the job's environment. These values are never stored."""
    secrets: list[str] = []
    """Names in the environment whose values are masked, besides those that look like secrets. A container
    gets these from the worker's environment."""
    workdir: Text = "."
    """The folder that the job starts in, relative to the suite's file."""
    timeout_s: PositiveFloat | Placeholder | None = None
    """The job is stopped after this long, as `timed_out`. By default the case's value of this name."""
    sampling: dict[str, float | Placeholder] = {}
    """The keys of `sampling` that differ from the suite's."""
    probe: Annotated[
        Union[bool, dict[str, Union[float, Placeholder, list[Text]]]], BeforeValidator(_apply_as_list)
    ] = False
    """Times the steps of a PyTorch, JAX or Keras script. Keys such as `stop_after_steps` also stop it."""
    cooldown: dict[str, float | Placeholder] = {}
    """The keys of `cooldown` that differ from the suite's. Only variables can be placeholders here."""
    tuning: Tuning | None = None
    """In place of the suite's `tuning`."""
    before: list[Command] = []
    """Commands that the host runs before the job, outside the measured time."""
    after: list[Command] = []
    """Commands that the host runs after the job, outside the measured time."""
    keep: Arguments = []
    """Patterns of the job's own files to keep, relative to `{trial_dir}`."""
    keep_limit_mb: PositiveFloat = 100
    """The most that the kept files may take together."""
    output_limit_mb: PositiveFloat = 64
    """`output.log` keeps this much of the start of the output, and its last MiB."""
    data: Arguments = []
    """Files and folders to evict from the page cache where the whole cache may not be dropped."""
    needs: list[Identifier] = []
    """Resources to make first, besides those that the job names in placeholders."""
    container: Container | None = None
    """Runs the job in an image."""
    parser: Annotated[
        ParserChoice, BeforeValidator(text_as("name"), json_schema_input_type=Union[ParserChoice, ParserName])
    ] = ParserChoice()
    """How to read the job's output: a parser's name, or a block."""

    @cached_property
    def derived_order(self) -> list[str]:
        """The names of the derived values, each after those that it reads."""
        return dependency_order(self.derived)

    @property
    def speedups(self) -> list[Any]:
        """The items of `probe.apply` as they are written, which may be placeholders."""
        written = [] if isinstance(self.probe, bool) else self.probe.get("apply", [])
        return written if isinstance(written, list) else [written]

    def is_secret(self, env_name: str) -> bool:
        """Returns whether this environment variable's value must be masked."""
        return env_name in self.secrets or looks_secret(env_name)
