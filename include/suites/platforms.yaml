# yaml-language-server: $schema=../suite.schema.json
name: platforms
description: >-
  A bidirectional LSTM on all of a host's GPUs, to compare providers by speed and price. Each platform is a host.
  Replaces benchmark.py of RaRe-Technologies/benchmark_GPU_platforms.
repetitions: 3
tables:
  - title: Platforms by time and price
    note: >-
      A measured duration includes loading the data, and an imported one doesn't. A cost needs the host's
      `price_usd_per_hour` in `fleet.yaml`.
    rows: [host, gpu_name, gpu_count]
    metrics: [duration_s, cost_usd, gpu_util_mean_pct, accuracy]
    ignore: [gpu_count, batch_size]  # A platform shares one global batch among all its GPUs.
variables:
  program: {default: builtin, choices: [builtin, original], description: "benchfleet's workloads, or the study's programs."}
  size: {default: full, choices: [full, small], description: "small: a short built-in check on the CPU."}
  epochs: {default: 4, description: --epochs}
  interval_s: {default: 1, description: --interval. Between readings of GPU use.}
  data_ratio: {default: 1.0, description: --data_ratio. The share of real data to use.}
  frameworks: {default: [pytorch], choices: [pytorch, jax, tensorflow], description: Built-in only.}
  data: {default: synthetic, description: "Built-in only. synthetic, or a CSV of labelled texts."}
  image: {default: "manneshiva/playground:benchmark-gpu-tfsource-keras", description: Original only.}
resources:
  lstm_image: {image: "{image}"}
jobs:
  - name: builtin
    only: {program: builtin, size: full}
    matrix: {framework: "{frameworks}"}
    <<: &labels {model: bidirectional_lstm, mode: train, precision: fp32, global_batch_size: 32}
    sampling: &sampling {health_interval_s: "{interval_s}"}
    derived:
      length: {by: data, values: {synthetic: [--steps, 2000]}, default: []}
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, lstm, --data, "{data}",
              --data-fraction, "{data_ratio}", "{length}", --epochs, "{epochs}", --global-batch-size, 32, --seed, 123,
              --gpus, "{gpu_count}"]

  - name: small
    only: {program: builtin, size: small}
    matrix: {framework: "{frameworks}"}
    <<: *labels
    gpus: 0
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, lstm, --small, --epochs, 2,
              --steps, 50, --eval-epochs, "1,2", --global-batch-size, 32, --seed, 123]
    timeout_s: 600

  - name: original
    only: {program: original, size: full}
    framework: keras
    <<: *labels
    sampling: *sampling
    # The platform only names the report, which is kept with a trial that knows its host.
    command: [python, benchmark.py, --platform, host, --epochs, "{epochs}", --interval, "{interval_s}",
              --data_ratio, "{data_ratio}"]
    container:
      image: "{lstm_image}"
      workdir: /benchmark-GPU-platforms
      mounts: ["{trial_dir}:/benchmark-GPU-platforms/results"]
      user: root
    parser: keras
    keep: [host-report.json]
