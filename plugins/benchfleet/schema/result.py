"""One row of `results`. The warehouse's columns and their reference page come from these fields."""

from __future__ import annotations

from typing import Literal, Optional

from pydantic import AwareDatetime, BaseModel, ConfigDict

from benchfleet.schema.finding import Verdict

Status = Literal["succeeded", "failed", "timed_out", "out_of_memory", "cancelled"]
SetAside = Literal["warmup", "ab", "bisect", "excluded"]
EnergyMethod = Literal["counter", "integrated_power", "mixed"]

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
    throughput_method: Literal["reported", "reported_median", "samples_over_time", "probe"] | None = None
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
