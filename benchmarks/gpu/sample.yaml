# yaml-language-server: $schema=../../include/suite.schema.json
name: sample
description: The real trials of `benchfleet sample`. sample.py runs them.
repetitions: 5
warmup_trials: 1
cooldown: {fixed_s: 10}
variables:
  gpu_count: {default: 1, description: 0 rehearses on the CPU with tiny models.}
jobs:
  # Both say python3, because {python} would put this machine's own path into the raw files.
  - name: resnet50
    framework: pytorch
    model: resnet50
    mode: train
    matrix: {precision: [tf32, bf16]}
    exclude: [{gpu_count: 0, precision: tf32}]
    derived:
      batch_size: {by: gpu_count, values: {0: 2}, default: 128}
      size: {by: gpu_count, values: {0: [--small, --steps, 2]}, default: [--steps, 80]}
    command: [python3, "{workloads}/train.py", --framework, pytorch, --model, resnet50, --gpus, "{gpu_count}",
              --precision, "{precision}", --batch-size, "{batch_size}", --epochs, 2, "{size}"]

  - name: llama
    framework: pytorch
    mode: train
    precision: bf16
    batch_size: 8
    matrix: {attention: [sdpa, eager]}
    derived:
      # Every trial ships its profile, which grows with the layers.
      shape:
        by: gpu_count
        values: {0: [--layers, 2, --width, 64, --heads, 2, --feed-forward, 192, --vocabulary, 256, --length, 32]}
        default: [--layers, 2]
    command: [python3, "{workloads}/huggingface_llm.py", --output-dir, "{trial_dir}", "{shape}",
              --batch-size, "{batch_size}", --attention, "{attention}"]
    probe: {stop_after_steps: 100}
