"""What a trial leaves: its row of `results`, its findings, and the detail behind them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, Optional

from pydantic import AwareDatetime, BaseModel, ConfigDict

from benchfleet.schema.event import PhaseName
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.metrics import METRICS, Better, own_metric
from benchfleet.schema.speedups import Speedup, StepPart

Verdict = Literal["trusted", "suspect", "rejected"]
_BEST_FIRST: tuple[Verdict, ...] = ("trusted", "suspect", "rejected")
Status = Literal["succeeded", "failed", "timed_out", "out_of_memory", "cancelled"]
SetAside = Literal["warmup", "ab", "bisect", "excluded"]
EnergyMethod = Literal["counter", "integrated_power", "mixed"]
ThroughputMethod = Literal["reported", "reported_median", "samples_over_time", "probe"]
MetricValue = Optional[float]
"""A number that is NULL only with a reason in `unmeasured`. Each has its entry in `metrics.METRICS`."""
FORMAT_VERSION = 2


class Result(BaseModel):
    """One row of `results`. The warehouse's columns and their reference page come from these fields."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    trial_id: str
    """The trial's id, which is unique across campaigns."""
    campaign_id: str
    """The run of the suite, or the import, that the trial belongs to."""
    case_id: str
    """The case's id. It is the same for the same suite, job and parameters, on any host and night."""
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
    """The model's name, as the job labels it."""
    framework: str | None = None
    """The framework's name, as the job labels it."""
    mode: Literal["train", "inference"] | None = None
    """`train` or `inference`, as the job labels it."""
    precision: str | None = None
    """The numeric precision, as the job labels it."""
    batch_size: int | None = None
    """The batch size on each GPU."""
    wrapper: str | None = None
    """`none`, or the tracer that ran the job."""
    host: str | None = None
    """The host's name in the fleet."""
    repetition: int | None = None
    """Which repetition of its case the trial is, from 1. It is 0 for a warm-up trial."""
    seed: int | None = None
    """The seed of the campaign's order of trials."""
    note: str | None = None
    """The note from the campaign's trigger form."""
    started_at: AwareDatetime | None = None
    """When the job started, in UTC. NULL for a trial that never ran."""
    status: Status | None = None
    """How the job ended. NULL where an imported format doesn't say."""
    status_reason: str | None = None
    """Why the trial did not succeed."""
    exit_code: int | None = None
    """The job's exit code, which is negative for a signal."""
    verdict: Verdict | None = None
    """`trusted`, `suspect` or `rejected`: the worst verdict among the trial's findings."""

    duration_s: MetricValue = None
    """The time from the job's start to its exit, on a monotonic clock."""
    throughput: MetricValue = None
    """Work a second on all GPUs together, without warm-up."""
    throughput_unit: str | None = None
    """The throughput's unit, such as `images/s`."""
    throughput_method: ThroughputMethod | None = None
    """Where the throughput is from: the job's one figure, their median, samples over time, or the probe."""
    samples: MetricValue = None
    """The samples processed in the train and inference phases."""
    loss: MetricValue = None
    """The last loss that the job reported, or else that of the probe's last step."""
    accuracy: MetricValue = None
    """The last accuracy that the job reported."""
    target_accuracy: float | None = None
    """The accuracy that the job trains to."""
    converged: bool | None = None
    """Whether the target was reached. NULL without a target."""
    time_to_target_s: MetricValue = None
    """The time from the job's start, or MLPerf's `run_start`, until the target was reached."""
    gpu_energy_to_target_j: MetricValue = None
    """The GPU energy over `time_to_target_s`."""
    scaling_factor: float | None = None
    """MLPerf's factor for the score, from `scaling.json`."""

    gpu_energy_j: MetricValue = None
    """The energy of the job's GPUs over its whole duration."""
    gpu_energy_method: EnergyMethod | None = None
    """`counter` or `integrated_power`, or `mixed` where the job's GPUs differ."""
    gpu_energy_integrated_j: MetricValue = None
    """The GPU energy from power readings alone, as a check on the counter."""
    gpu_energy_net_j: MetricValue = None
    """The GPU energy less the idle draw over the same time."""
    gpu_energy_per_sample_j: MetricValue = None
    """Gross GPU energy per sample: of the probe's steady steps, or else of the train or inference phases."""
    gpu_idle_power_w: MetricValue = None
    """The power of the job's GPUs together, at rest just before the job."""
    gpu_power_mean_w: MetricValue = None
    """The GPU energy divided by the duration."""
    gpu_temp_max_c: MetricValue = None
    """The highest temperature of any of the job's GPUs."""
    gpu_util_mean_pct: MetricValue = None
    """The mean utilisation, over time and over the job's GPUs."""
    gpu_memory_max_bytes: MetricValue = None
    """The most memory in use on any one of the job's GPUs."""
    cpu_energy_j: MetricValue = None
    """The energy of all the host's CPU packages, from RAPL."""
    dram_energy_j: MetricValue = None
    """The energy of all the host's memory, from RAPL."""
    system_energy_j: MetricValue = None
    """The energy metered at the power supply. Only imported MLPerf power logs have it."""
    cost_usd: MetricValue = None
    """The cost of the duration at the host's hourly price."""
    co2_g: MetricValue = None
    """The CO₂ of the measured GPU, CPU and DRAM energy, at the host's grid intensity."""

    cooldown_s: MetricValue = None
    """The time from the previous job's exit to the end of the cooldown."""
    start_temp_excess_c: MetricValue = None
    """How far above its idle temperature the warmest GPU started."""
    gpu_throttled_s: MetricValue = None
    """Time slowed by heat, a power brake or a lasting hardware slowdown, on the worst GPU."""
    gpu_power_capped_s: MetricValue = None
    """Time at the software power cap, which is normal under full load, on the worst GPU."""
    sample_gap_max_s: MetricValue = None
    """The most that a power reading came late."""
    energy_disagreement_pct: MetricValue = None
    """The gap between counter and integrated power, beyond what sampling explains, on the worst GPU."""
    other_cpu_pct: MetricValue = None
    """The share of the host's CPU time that went to other processes."""
    throughput_outlier_ratio: MetricValue = None
    """How many times off the median the throughput is: among the job's reports, or its case's trials."""

    hostname: str | None = None
    """What the machine calls itself."""
    gpu_count: int | None = None
    """How many GPUs the job was given."""
    gpu_name: str | None = None
    """The model, or models, of the job's GPUs."""
    gpu_uuids: str | None = None
    """The UUIDs of the job's GPUs, joined by commas."""
    cpu_name: str | None = None
    """The CPU's model."""
    cpu_count: int | None = None
    """How many logical CPUs the job could use, by its affinity and its cgroup's quota, rounded up."""
    memory_bytes: int | None = None
    """The memory that the job could use: the host's, or its cgroup's or container's limit."""
    driver_version: str | None = None
    """The GPU driver's version."""
    cuda_version: str | None = None
    """The newest CUDA version that the driver supports."""
    kernel: str | None = None
    """The kernel's release."""
    python_version: str | None = None
    """The version of the worker's Python, which is what `{python}` runs."""
    framework_version: str | None = None
    """The framework's version, as the job reported it or else as the probe saw it."""
    image_digest: str | None = None
    """The digest of the container's image."""
    commits: str | None = None
    """JSON: each repository resource's commit."""
    packages_sha256: str | None = None
    """A checksum of the package versions in the job's virtual environments. `measurement.json` lists them."""
    raw_uri: str | None = None
    """The folder of the trial's raw files."""
    airflow_path: str | None = None
    """The page of the trial's task in Airflow, under its base URL."""
    gpu_power_limit_w: float | None = None
    """The power limit that the job met, on the GPU where it was lowest."""
    gpu_clocks_mhz: str | None = None
    """The clocks that the job's GPUs were set to, as `memory,graphics`."""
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
    """The time from the job's start until its first step had ended."""
    step_time_p50_s: MetricValue = None
    """The median time of the steps after warm-up."""
    step_time_p99_s: MetricValue = None
    """The 99th percentile of the times of the steps after warm-up."""
    data_wait_pct: MetricValue = None
    """The share of the steady steps' time that was lost waiting for a DataLoader, on the worst rank."""
    samples_per_step: MetricValue = None
    """The samples in the mean steady step, on all ranks together."""
    tokens_per_step: MetricValue = None
    """The tokens in the mean steady step, on all ranks together and without padding."""
    tokens_per_s: MetricValue = None
    """Tokens a second on all GPUs together, without warm-up or padding."""
    gpu_energy_per_step_j: MetricValue = None
    """Gross GPU energy per step, over the steady steps alone."""
    gpu_energy_per_token_j: MetricValue = None
    """Gross GPU energy per token, over the steady steps alone."""
    flops_per_step: MetricValue = None
    """A step's FLOPs in matrix products, convolutions and attention on all ranks, without recomputed work."""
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
    """The most host memory that the job's own processes held."""
    memory_growth_bytes_per_step: MetricValue = None
    """How fast the job's host memory grew over the steady steps. Negative if it shrank."""
    gpu_allocated_peak_bytes: MetricValue = None
    """The most GPU memory that the framework's allocator had handed out."""
    gpu_allocated_growth_bytes_per_step: MetricValue = None
    """How fast the allocated GPU memory grew over the steady steps. Negative if it shrank."""
    cost_per_step_usd: MetricValue = None
    """The cost of a steady step at the host's hourly price."""
    cost_per_million_tokens_usd: MetricValue = None
    """The cost of a million tokens, without padding, in the steady steps at the host's hourly price."""
    padding_pct: MetricValue = None
    """The share of a step's token positions that are padding."""
    corrections: str | None = None
    """The corrections of benchfleet's own method that its figures have, joined by commas."""
    job_digests: str | None = None
    """JSON: a short digest of each part of the job as its suite wrote it, such as `command` or `env.NAME`."""
    learning: MetricValue = None
    """The mean of the early losses. With a fixed seed, it moves only if the job learns something else."""
    learning_steps: str | None = None
    """Which losses `learning` is the mean of. Trials are compared on it only where this is the same."""


class Finding(BaseModel, frozen=True, use_attribute_docstrings=True):
    """Something that was noticed about a trial, and what it means for the trial's verdict."""

    code: str
    """The kind of finding, such as `throttled`."""
    verdict: Verdict
    """The best verdict that a trial with this finding can have: `trusted` only informs."""
    evidence: str
    """What was seen."""
    remedy: str
    """What to do about it."""
    expectation_column: str | None = None
    """The first column that the failed expectation checks, or `*`. NULL for any other kind of finding."""


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Returns the worst verdict among the findings, or `trusted` if there are none."""
    return max((finding.verdict for finding in findings), key=_BEST_FIRST.index, default="trusted")


class Phase(BaseModel, use_attribute_docstrings=True):
    """One phase of a job, with its time, work and energy: a row of `phases`."""

    phase: PhaseName
    """The phase's name, as the job gave it."""
    epoch: int | None = None
    """The epoch, as the job numbered it."""
    start_s: float
    """When the phase began, since the job's start."""
    duration_s: float
    """The phase's length. A trial's phases sum to its duration."""
    samples: float | None = None
    """The samples that the job reported in the phase."""
    gpu_energy_j: float | None = None
    """The GPU energy of the phase. A trial's phases sum to its energy."""
    gpu_energy_net_j: float | None = None
    """The phase's GPU energy less the idle draw."""
    cpu_energy_j: float | None = None
    """The phase's CPU energy from RAPL, interpolated between readings."""
    dram_energy_j: float | None = None
    """The phase's DRAM energy from RAPL, interpolated between readings."""
    gpu_energy_error_j: float | None = None
    """The most that `gpu_energy_j` can be off, either way, from what the card's own sensor counted."""


class Epoch(BaseModel, use_attribute_docstrings=True):
    """One epoch of a job: a row of `epochs`."""

    epoch: int
    """The epoch, as the job numbered it."""
    duration_s: float | None = None
    """The length of the epoch's train or inference phases."""
    samples: float | None = None
    """The samples in the epoch's train or inference phases."""
    gpu_energy_j: float | None = None
    """The GPU energy of the epoch's train or inference phases."""
    loss: float | None = None
    """The last loss reported in the epoch."""
    accuracy: float | None = None
    """The last accuracy reported in the epoch."""


class GpuResult(BaseModel, use_attribute_docstrings=True):
    """One of a trial's GPUs: a row of `trial_gpus`."""

    uuid: str
    """The card's UUID, which is the same on any host and night."""
    gpu_index: int | None = None
    """The card's number in nvidia-smi or amd-smi."""
    name: str | None = None
    """The card's model."""
    shared: bool = False
    """Whether its power sensor also counts hardware that the job wasn't given, as with MIG slices."""
    energy_j: float | None = None
    """The card's energy over the job's duration."""
    energy_method: EnergyMethod | None = None
    """`counter` or `integrated_power`."""
    energy_integrated_j: float | None = None
    """The card's energy from power readings alone."""
    idle_power_w: float | None = None
    """The card's power at rest, just before the job."""
    start_temp_c: float | None = None
    """The card's temperature when the job started."""
    temp_max_c: float | None = None
    """The card's highest temperature during the job."""
    util_mean_pct: float | None = None
    """The card's mean utilisation during the job."""
    clock_mean_mhz: float | None = None
    """The card's mean clock during the job."""
    memory_max_bytes: float | None = None
    """The most memory in use on the card during the job."""
    corrected_ecc_errors: float | None = None
    """Corrected memory errors during the job. This and the rest are NULL where the card doesn't say."""
    uncorrected_ecc_errors: float | None = None
    """Uncorrected memory errors during the job."""
    xid_count: int | None = None
    """Xid events, NVIDIA's reports of errors, during the job. Counting stops at 100."""
    xids: str | None = None
    """The distinct codes of the Xid events, joined by commas."""
    remapped_rows: int | None = None
    """Rows of memory that the card has replaced with spares, in its life."""
    remap_pending: bool | None = None
    """Whether a bad row of memory stays in use until the card is reset."""
    remap_failed: bool | None = None
    """Whether a bad row of memory could not be replaced."""
    pcie_generation: int | None = None
    """The generation of the best PCIe link seen under load. NULL if the card was hardly busy."""
    pcie_width: int | None = None
    """The lanes of the best PCIe link seen under load."""
    pcie_max_generation: int | None = None
    """The highest PCIe generation that the card allows: on NVIDIA, in this machine."""
    pcie_max_width: int | None = None
    """The most PCIe lanes that the card allows: on NVIDIA, in this machine."""
    node: str | None = None
    """The card's node, as in `trial_nodes`. NULL for a trial that has no rows there."""


class NodeResult(BaseModel, use_attribute_docstrings=True):
    """One of a trial's nodes: a row of `trial_nodes`."""

    node: str
    """The node's name in its scheduler or in the fleet."""
    rank: int
    """The node's `{node_rank}`."""
    status: Status | None = None
    """How the node's part ended. NULL if its folder was lost."""
    status_reason: str | None = None
    """Why the node's part did not succeed, which may be that another node had ended."""
    exit_code: int | None = None
    """The exit code of the node's own command."""
    gpu_energy_j: float | None = None
    """The energy of the node's GPUs, from the first node's start to the last node's exit."""
    gpu_power_mean_w: float | None = None
    """The mean power of the node's GPUs, from the first node's start to the last node's exit."""
    gpu_idle_power_w: float | None = None
    """The power of the node's GPUs together, at rest just before the job."""
    cpu_energy_j: float | None = None
    """The node's CPU energy, from RAPL."""
    dram_energy_j: float | None = None
    """The node's DRAM energy, from RAPL."""
    cost_usd: float | None = None
    """The cost at the node's own hourly price."""
    gpu_temp_max_c: float | None = None
    """The highest temperature of any of the node's GPUs."""
    gpu_util_mean_pct: float | None = None
    """The mean utilisation, over time and over the node's GPUs."""
    gpu_throttled_s: float | None = None
    """The time throttled, on the node's worst GPU."""
    gpu_power_capped_s: float | None = None
    """The time at the power cap, on the node's worst GPU."""
    other_cpu_pct: float | None = None
    """The share of the node's CPU time that went to other processes."""
    hostname: str | None = None
    """What the node calls itself."""
    gpu_count: int | None = None
    """How many GPUs the job had on the node."""
    gpu_name: str | None = None
    """The model, or models, of the job's GPUs on the node."""
    gpu_uuids: str | None = None
    """The UUIDs of the job's GPUs on the node, joined by commas."""
    cpu_name: str | None = None
    """The model of the node's CPU."""
    driver_version: str | None = None
    """The version of the node's GPU driver."""
    kernel: str | None = None
    """The release of the node's kernel."""


class Action(BaseModel, use_attribute_docstrings=True):
    """One step of preparing a host for a trial: a row of `preparation`."""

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
    """A trial's result with all its detail. This is the format of `measurement.json`."""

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
    """The job's own metrics, by name."""
    declared_metrics: dict[str, Declaration] = {}
    """The suite's `metrics`: the job's own, and the columns that it asks to have watched."""
    was: list[str] = []
    """The job's former names."""
    learning_record: LearningRecord | None = None
    """None if the job gave no loss."""
    loss_curve: dict[int, float] = {}
    """The median loss that the probe saw in steps 1 to 7, 8 to 15, 16 to 31 and so on, by the first step."""
    step_parts: list[StepPart] = []
    """Where a steady step's time goes, the largest share first."""
    speedups: list[Speedup] = []
    """Those that the probe applied, and whether each of the others would change the script."""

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
    """A stored measurement's summary, address and checksum, which is what XCom carries."""

    summary: dict[str, Any]
    """The measurement without what grows with the job's length."""
    uri: str
    sha256: str
