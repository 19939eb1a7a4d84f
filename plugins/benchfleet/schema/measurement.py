"""What a trial leaves: its row of `results`, its findings, and the detail behind them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, Optional

from pydantic import AwareDatetime, BaseModel, ConfigDict

from benchfleet.schema.event import PhaseName
from benchfleet.schema.metrics import METRICS, Better, own_metric

# MERGED finding:
# Findings, and the verdict that they add up to.

Verdict = Literal["trusted", "suspect", "rejected"]
_BEST_FIRST: tuple[Verdict, ...] = ("trusted", "suspect", "rejected")


class Finding(BaseModel, frozen=True, use_attribute_docstrings=True):
    code: str
    """Its kind."""
    verdict: Verdict
    """The best verdict that a trial with this finding can have: `trusted` only informs."""
    evidence: str
    """What was seen."""
    remedy: str
    """What to do."""
    expectation_column: str | None = None
    """The first column that the failed expectation checks, or `*`. NULL for any other kind of finding."""


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    return max((finding.verdict for finding in findings), key=_BEST_FIRST.index, default="trusted")


# MERGED result:
# One row of `results`. The warehouse's columns and their reference page come from these fields.

Status = Literal["succeeded", "failed", "timed_out", "out_of_memory", "cancelled"]
SetAside = Literal["warmup", "ab", "bisect", "excluded"]
EnergyMethod = Literal["counter", "integrated_power", "mixed"]
ThroughputMethod = Literal["reported", "reported_median", "samples_over_time", "probe"]

MetricValue = Optional[float]
"""A number that is NULL only with a reason in `unmeasured`. Each has its entry in `metrics.METRICS`."""


class Result(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    trial_id: str
    """Unique across campaigns."""
    campaign_id: str
    """The run of the suite, or the import, that the trial belongs to."""
    case_id: str
    """The same for the same suite, job and parameters, on any host and night."""
    source: str = "benchfleet"
    """`benchfleet`, or the format that the trial was imported from."""
    suite: str | None = None
    """The suite's name."""
    job: str
    """The job's name."""
    parameters: str = "{}"
    """JSON: the case's matrix values and the variables that the job reads."""
    derived: str = "{}"
    """JSON: the values that follow from the parameters."""
    model: str | None = None
    """As the job labels it."""
    framework: str | None = None
    """As the job labels it."""
    mode: Literal["train", "inference"] | None = None
    """As the job labels it."""
    precision: str | None = None
    """As the job labels it."""
    batch_size: int | None = None
    """Per GPU."""
    wrapper: str | None = None
    """`none`, or the tracer that ran the job."""
    host: str | None = None
    """The name in the fleet."""
    repetition: int | None = None
    """From 1. It is 0 for a warm-up trial."""
    seed: int | None = None
    """Of the campaign's order of trials."""
    note: str | None = None
    """From the trigger form."""
    started_at: AwareDatetime | None = None
    """UTC. NULL for a trial that never ran."""
    status: Status | None = None
    """How the job ended. NULL where an imported format doesn't say."""
    status_reason: str | None = None
    """Why it did not succeed."""
    exit_code: int | None = None
    """Negative for a signal."""
    verdict: Verdict | None = None
    """The worst of the trial's findings."""

    duration_s: MetricValue = None
    """From the job's start to its exit, on a monotonic clock."""
    throughput: MetricValue = None
    """On all GPUs together, without warm-up."""
    throughput_unit: str | None = None
    """Such as `images/s`."""
    throughput_method: ThroughputMethod | None = None
    """The job's one figure, the median of its figures, its samples over their phases' time, or the probe."""
    samples: MetricValue = None
    """Processed in the train and inference phases."""
    loss: MetricValue = None
    """The last that the job reported, or else that of the probe's last step."""
    accuracy: MetricValue = None
    """The last that the job reported."""
    target_accuracy: float | None = None
    """As the job sets it."""
    converged: bool | None = None
    """Whether the target was reached. NULL without a target."""
    time_to_target_s: MetricValue = None
    """From the job's start, or MLPerf's `run_start`, until the target was reached."""
    gpu_energy_to_target_j: MetricValue = None
    """Over the same time."""
    scaling_factor: float | None = None
    """MLPerf's factor for the score, from `scaling.json`."""

    gpu_energy_j: MetricValue = None
    """Of the job's GPUs only, over the whole duration."""
    gpu_energy_method: EnergyMethod | None = None
    """`mixed` where the job's GPUs differ."""
    gpu_energy_integrated_j: MetricValue = None
    """The same from power readings alone, as a check."""
    gpu_energy_net_j: MetricValue = None
    """Less the idle draw over the same time."""
    gpu_energy_per_sample_j: MetricValue = None
    """Gross energy of the train and inference phases over their samples."""
    gpu_idle_power_w: MetricValue = None
    """Of the job's GPUs together, just before the job."""
    gpu_power_mean_w: MetricValue = None
    """Energy over duration."""
    gpu_temp_max_c: MetricValue = None
    """Of the hottest GPU."""
    gpu_util_mean_pct: MetricValue = None
    """Over time and GPUs."""
    gpu_memory_max_bytes: MetricValue = None
    """Of the fullest GPU."""
    cpu_energy_j: MetricValue = None
    """Of all the host's CPU packages, from RAPL."""
    dram_energy_j: MetricValue = None
    """Of all the host's memory, from RAPL."""
    system_energy_j: MetricValue = None
    """Metered at the power supply. Only imported MLPerf power logs have it."""
    cost_usd: MetricValue = None
    """The duration at the host's hourly price."""
    co2_g: MetricValue = None
    """The measured GPU, CPU and DRAM energy at the host's grid intensity."""

    cooldown_s: MetricValue = None
    """The rest since the previous job's exit, when the cooldown ended."""
    start_temp_excess_c: MetricValue = None
    """How far above its idle temperature the warmest GPU started."""
    gpu_throttled_s: MetricValue = None
    """Time slowed by heat, a power brake or a lasting hardware slowdown, on the worst GPU."""
    gpu_power_capped_s: MetricValue = None
    """Time at the software power cap, which is normal under full load, on the worst GPU."""
    sample_gap_max_s: MetricValue = None
    """The most that a power reading came late."""
    energy_disagreement_pct: MetricValue = None
    """Between counter and integrated power, beyond what sampling explains, on the worst GPU."""
    other_cpu_pct: MetricValue = None
    """The share of the host's CPU time that went to other processes."""
    throughput_outlier_ratio: MetricValue = None
    """How many times off the median the throughput is: among the job's reports, or its case's trials."""

    hostname: str | None = None
    """What the machine calls itself."""
    gpu_count: int | None = None
    """How many GPUs the job was given."""
    gpu_name: str | None = None
    """Their model, or models."""
    gpu_uuids: str | None = None
    """Joined by commas."""
    cpu_name: str | None = None
    """The CPU's model."""
    cpu_count: int | None = None
    """Logical CPUs."""
    memory_bytes: int | None = None
    """The host's memory."""
    driver_version: str | None = None
    """Of the GPU driver."""
    cuda_version: str | None = None
    """The newest that the driver supports."""
    kernel: str | None = None
    """The kernel's release."""
    python_version: str | None = None
    """Of the worker, which is what `{python}` runs."""
    framework_version: str | None = None
    """As the job reported it, or else as the probe saw it."""
    image_digest: str | None = None
    """Of the container's image."""
    commits: str | None = None
    """JSON: each repository resource's commit."""
    packages_sha256: str | None = None
    """Of the package versions in the job's virtual environments, which `measurement.json` lists."""
    raw_uri: str | None = None
    """The folder of the trial's raw files."""
    airflow_path: str | None = None
    """The page of the trial's task in Airflow, under its base URL."""
    gpu_power_limit_w: float | None = None
    """The power limit that the job met, on the GPU where it was lowest."""
    gpu_clocks_mhz: str | None = None
    """The clocks that its GPUs were set to, as `memory,graphics`."""
    tuning: str | None = None
    """JSON: the tuning that the suite asked for. NULL or `{}` if it asked for none."""
    timeout_variables: str | None = None
    """JSON: the parameters that set nothing but the job's timeout."""
    history_id: str | None = None
    """Like `case_id`, but the same under any timeout, and another under other tuning. Set on loading."""
    nodes: str | None = None
    """On a pool or a set of hosts, the machines that ran the trial, joined by commas."""
    node_count: int | None = None
    """How many machines ran the job together."""
    set_aside: SetAside | None = None
    """Why the trial joins no history or statistic: `warmup`, `ab`, `bisect` or `excluded`. Otherwise NULL."""

    steps: MetricValue = None
    """Updates of the weights, or in inference calls of the model, that the probe timed, with warm-up."""
    first_step_s: MetricValue = None
    """From the job's start until its first step had ended."""
    step_time_p50_s: MetricValue = None
    """The median of the steps after warm-up."""
    step_time_p99_s: MetricValue = None
    """Their 99th percentile."""
    data_wait_pct: MetricValue = None
    """The share of the steady steps' time that was lost waiting for a DataLoader, on the worst rank."""
    samples_per_step: MetricValue = None
    """On all ranks together, in the mean steady step."""
    tokens_per_step: MetricValue = None
    """The same for tokens, without padding."""
    tokens_per_s: MetricValue = None
    """On all GPUs together, without warm-up or padding."""
    gpu_energy_per_step_j: MetricValue = None
    """Gross, over the steady steps alone."""
    gpu_energy_per_token_j: MetricValue = None
    """Gross, over the steady steps alone."""
    flops_per_step: MetricValue = None
    """Of the model's matrix products, convolutions and attention on all ranks, without recomputed work."""
    mfu_pct: MetricValue = None
    """The model's FLOPs a second, as a share of the dense peak of the job's GPUs."""
    slowest_rank: int | None = None
    """The rank that the others waited for most. NULL without the probe, and for one process."""
    stopped_when_measured: bool | None = None
    """True if the probe ended the job. Its duration and totals are then not judged."""
    size_variables: str | None = None
    """JSON: the parameters that say how many nodes and GPUs the job gets."""

    paused_pct: MetricValue = None
    """The share of the steady window that rates leave out, such as evaluation and checkpoints."""
    compile_s: MetricValue = None
    """Time spent compiling."""
    recompilations: MetricValue = None
    """How often the job compiled after the warm-up."""
    memory_peak_bytes: MetricValue = None
    """Of the job's own processes, in the host's memory."""
    memory_growth_bytes_per_step: MetricValue = None
    """How fast that memory grew over the steady steps. Negative if it shrank."""
    gpu_allocated_peak_bytes: MetricValue = None
    """The most GPU memory that the framework's allocator had handed out."""
    gpu_allocated_growth_bytes_per_step: MetricValue = None
    """How fast the allocated memory grew over the steady steps. Negative if it shrank."""
    cost_per_step_usd: MetricValue = None
    """The host's hourly price, over the steady steps alone."""
    cost_per_million_tokens_usd: MetricValue = None
    """The same for a million tokens, without padding."""
    padding_pct: MetricValue = None
    """The share of a step's token positions that are padding."""
    corrections: str | None = None
    """The corrections of benchfleet's own method that its figures have, joined by commas."""


_NAMES = tuple(Result.model_fields)
LATER_COLUMNS = _NAMES[_NAMES.index("airflow_path") + 1 :]
"""Added after the first release. A suite may already have a variable of the same name, which then wins."""


# MERGED measurement:
# What a trial leaves: its result, and the detail behind it. This is the format of `measurement.json`.

FORMAT_VERSION = 2


class Phase(BaseModel, use_attribute_docstrings=True):
    phase: PhaseName
    """As the job named it."""
    epoch: int | None = None
    """As the job numbered it."""
    start_s: float
    """Since the job's start."""
    duration_s: float
    """A trial's phases sum to its duration."""
    samples: float | None = None
    """As the job reported them."""
    gpu_energy_j: float | None = None
    """A trial's phases sum to its energy."""
    gpu_energy_net_j: float | None = None
    """Less the idle draw."""
    cpu_energy_j: float | None = None
    """RAPL, interpolated between readings."""
    dram_energy_j: float | None = None
    """RAPL, interpolated between readings."""
    gpu_energy_error_j: float | None = None
    """The most that `gpu_energy_j` can be off, either way, from what the card's own sensor counted."""


class Epoch(BaseModel, use_attribute_docstrings=True):
    epoch: int
    """As the job numbered it."""
    duration_s: float | None = None
    """Of its train and inference phases."""
    samples: float | None = None
    """In those phases."""
    gpu_energy_j: float | None = None
    """Of those phases."""
    loss: float | None = None
    """The last reported in the epoch."""
    accuracy: float | None = None
    """The last reported in the epoch."""


class GpuResult(BaseModel, use_attribute_docstrings=True):
    uuid: str
    """The card, on any host and night."""
    gpu_index: int | None = None
    """As nvidia-smi or amd-smi numbers it."""
    name: str | None = None
    """Its model."""
    shared: bool = False
    """The job had MIG slices of it, and the readings are of the whole card."""
    energy_j: float | None = None
    """Over the job's duration."""
    energy_method: EnergyMethod | None = None
    """From the counter, or from power readings."""
    energy_integrated_j: float | None = None
    """From power readings alone."""
    idle_power_w: float | None = None
    """Just before the job."""
    start_temp_c: float | None = None
    """When the job started."""
    temp_max_c: float | None = None
    """During the job."""
    util_mean_pct: float | None = None
    """During the job."""
    clock_mean_mhz: float | None = None
    """During the job."""
    memory_max_bytes: float | None = None
    """During the job."""
    corrected_ecc_errors: float | None = None
    """During the job. This and the rest are NULL where the card doesn't say."""
    uncorrected_ecc_errors: float | None = None
    """During the job."""
    xid_count: int | None = None
    """Xid events, NVIDIA's reports of errors, during the job. Counting stops at 100."""
    xids: str | None = None
    """Their distinct codes, joined by commas."""
    remapped_rows: int | None = None
    """Rows of memory that the card has replaced with spares, in its life."""
    remap_pending: bool | None = None
    """A bad row stays in use until the card is reset."""
    remap_failed: bool | None = None
    """A bad row could not be replaced."""
    pcie_generation: int | None = None
    """Of the best link seen under load. NULL if the card was hardly busy."""
    pcie_width: int | None = None
    """That link's lanes."""
    pcie_max_generation: int | None = None
    """The most that the card allows: on NVIDIA, in this machine."""
    pcie_max_width: int | None = None
    """The same for lanes."""
    node: str | None = None
    """As in `trial_nodes`. NULL for a trial that has no rows there."""


class NodeResult(BaseModel, use_attribute_docstrings=True):
    node: str
    """As its scheduler or the fleet names it."""
    rank: int
    """Its `{node_rank}`."""
    status: Status | None = None
    """How its part ended. NULL if its folder was lost."""
    status_reason: str | None = None
    """Why it did not succeed, which may be that another node had ended."""
    exit_code: int | None = None
    """Of its own command."""
    gpu_energy_j: float | None = None
    """Of its GPUs, from the first node's start to the last node's exit."""
    gpu_power_mean_w: float | None = None
    """That energy over that time."""
    gpu_idle_power_w: float | None = None
    """Of its GPUs together, just before the job."""
    cpu_energy_j: float | None = None
    """From RAPL."""
    dram_energy_j: float | None = None
    """From RAPL."""
    cost_usd: float | None = None
    """At its own hourly price."""
    gpu_temp_max_c: float | None = None
    """Of its hottest GPU."""
    gpu_util_mean_pct: float | None = None
    """Over time and its GPUs."""
    gpu_throttled_s: float | None = None
    """On its worst GPU."""
    gpu_power_capped_s: float | None = None
    """On its worst GPU."""
    other_cpu_pct: float | None = None
    """The share of its CPU time that went to other processes."""
    hostname: str | None = None
    """What it calls itself."""
    gpu_count: int | None = None
    """How many GPUs the job had on it."""
    gpu_name: str | None = None
    """Their model, or models."""
    gpu_uuids: str | None = None
    """Joined by commas."""
    cpu_name: str | None = None
    """Its CPU's model."""
    driver_version: str | None = None
    """Of its GPU driver."""
    kernel: str | None = None
    """Its kernel's release."""


class Action(BaseModel, use_attribute_docstrings=True):
    action: str
    """A step of preparing the host, such as `cpu_governor`, `drop_caches` or `cooldown`."""
    done: bool
    """Whether it was done."""
    detail: str
    """What was done, or why not."""


class Declaration(BaseModel):
    """What a suite said of a metric."""

    better: Better | None = None
    unit: str | None = None


class Measurement(Result):
    format_version: int = FORMAT_VERSION
    findings: list[Finding] = []
    unmeasured: dict[str, str] = {}
    """Why each NULL metric is NULL."""
    phases: list[Phase] = []
    epochs: list[Epoch] = []
    gpus: list[GpuResult] = []
    preparation: list[Action] = []
    environment: dict[str, Any] = {}
    """The rest of what the job met: its command, the host's GPUs, package versions."""
    files: dict[str, int] = {}
    """The raw files beside this one, and their sizes in bytes."""
    node_results: list[NodeResult] = []
    node_rank: int | None = None
    """Only in what one node wrote, before it has been combined with the trial's other nodes."""
    metrics: dict[str, float | None] = {}
    """The job's own, by name."""
    declared_metrics: dict[str, Declaration] = {}
    """The suite's `metrics`: the job's own, and the columns that it asks to have watched."""
    was: list[str] = []
    """The job's former names."""

    def set_metric(self, name: str, value: float | None, why_null: str) -> None:
        """Sets a metric, and records `why_null` if it has no value."""
        setattr(self, name, value)
        if value is None:
            self.unmeasured[name] = why_null

    def explain_nulls(self, reason: str) -> None:
        """Gives this reason to each NULL metric that has none of its own."""
        nulls = [name for name in METRICS if getattr(self, name) is None]
        nulls += [own_metric(name).name for name, value in self.metrics.items() if value is None]
        self.unmeasured = {name: self.unmeasured.get(name, reason) for name in nulls}


class MeasurementRef(BaseModel):
    """What XCom carries."""

    summary: dict[str, Any]
    """The measurement without what grows with the job's length."""
    uri: str
    sha256: str
