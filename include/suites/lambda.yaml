# yaml-language-server: $schema=../suite.schema.json
name: lambda
description: Throughput and temperature of eight CNNs. Replaces benchmark.sh of lambdal/lambda-tensorflow-benchmark.
repetitions: 3
tables:
  - &throughput
    title: Throughput by GPU, model and precision
    note: "`batch_size` is per GPU, where Lambda's tables give the global one."
    rows: [mode, precision, gpu_name, gpu_count]
    columns: [model]
    metrics: [throughput]
    show: [mean]
    ignore: [batch_size]  # Each card takes a batch that suits its memory.
  - {<<: *throughput, title: Throughput relative to one card, note: "", baseline: [gpu_name, gpu_count], show: [ratio]}
variables:
  program: {default: builtin, choices: [builtin, original], description: "benchfleet's workloads, or the study's programs."}
  size: {default: full, choices: [full, small], description: "small: a short built-in check on the CPU."}
  gpu_counts: {default: [1], description: How many GPUs each case uses. 0 is the CPU.}
  gpu_indexes: {default: [], description: "GPU_INDEX. Each case takes the first of these, or else of the host's."}
  num_batches: {default: 100, description: NUM_BATCHES}
  thermal_interval_s: {default: 1.0, description: THERMAL_INTERVAL}
  models:
    default: [resnet50, resnet152, inception3, inception4, vgg16, alexnet]
    choices: [resnet50, resnet101, resnet152, inception3, inception4, vgg16, alexnet, ssd300]
    description: MODELS
  precisions: {default: [fp32, fp16], choices: [fp32, fp16, tf32, bf16], description: PRECISION. The original has the first two.}
  modes: {default: [train, inference], choices: [train, inference], description: RUN_MODE}
  data_modes: {default: [syn], choices: [syn, real], description: DATA_MODE}
  distortions: {default: [true, false], description: "true, false or both. Synthetic data is never distorted."}
  data_dir: {default: /data/imagenet_mini, description: "For real data: images, or TFRecords for the original."}
  batch: {default: table, description: "Per GPU: table (by GPU memory), largest (that fits), or a number."}
  rest_s: {default: 10, description: The least rest between trials.}
  frameworks:
    default: [pytorch]
    choices: [pytorch, jax, tensorflow]
    description: Built-in only. jax and tensorflow have only resnet50 and alexnet.
  variable_updates:
    default: [replicated]
    choices: [replicated, parameter_server, independent]
    description: Original only. VARIABLE_UPDATE
  xla: {default: true, description: Original only. Lambda's published runs compile with XLA.}
  revision:
    default: c17619db95dca6819821bed1260b9d544ddcb948
    description: Original only. Of lambdal/lambda-tensorflow-benchmark.
  tensorflow_python: {default: venv, description: "Original only. A Python that has TensorFlow, or venv to make one."}
  venv_python: {default: python3.7, description: Original only. The Python of the virtual environment.}
  tensorflow:
    default: tensorflow==2.4.4
    description: Original only. As pip takes it. ssd300 needs 1.15, and object_detection of tensorflow/models on PYTHONPATH.
resources:
  lambda: {repository: "https://github.com/lambdal/lambda-tensorflow-benchmark.git", revision: "{revision}"}
  # A TensorFlow of that time allows later versions of protobuf, but fails to import with them.
  venv: {venv: ["{tensorflow}", protobuf<3.21], python: "{venv_python}"}
jobs:
  - name: builtin
    only: {program: builtin, size: full}
    matrix:
      <<: &axes
        model: "{models}"
        precision: "{precisions}"
        mode: "{modes}"
        data_mode: "{data_modes}"
        distortions: "{distortions}"
        gpu_count: "{gpu_counts}"
      framework: "{frameworks}"
    exclude:
      - &distorted_synthetic {data_mode: syn, distortions: true}
      - {framework: [jax, tensorflow], model: [resnet101, resnet152, inception3, inception4, vgg16, ssd300]}
    <<: &conditions
      gpus: "{gpu_indexes}"
      sampling: {health_interval_s: "{thermal_interval_s}"}
      cooldown: {min_s: "{rest_s}"}
    derived:
      source: {by: data_mode, values: {syn: synthetic, real: "{data_dir}"}}
      distorting: {by: distortions, values: {true: [--distortions], false: []}}
      briefly: [--steps, 2]
      batch_size: &batch_size
        by: batch
        default: "{batch}"
        values:
          largest: {largest_that_fits: {min: 8, max: 16384, multiple_of: 8, arguments: ["{briefly}"]}}
          # Lambda's own sizes. It has none for resnet101, or above 48 GiB.
          table:
            by: precision
            values:
              fp32: &fp32
                by: model
                values:
                  resnet50: {by_gpu_memory_gib: {6: 32, 8: 40, 10: 56, 12: 64, 16: 96, 24: 112, 32: 192, 40: 224, 48: 256}}
                  resnet152: &deep_fp32 {by_gpu_memory_gib: {6: 16, 8: 16, 10: 24, 12: 32, 16: 64, 24: 48, 32: 96, 40: 112, 48: 128}}
                  resnet101: *deep_fp32
                  inception3: {by_gpu_memory_gib: {6: 32, 8: 40, 10: 56, 12: 64, 16: 96, 24: 112, 32: 192, 40: 224, 48: 256}}
                  inception4: {by_gpu_memory_gib: {6: 8, 8: 8, 10: 12, 12: 16, 16: 24, 24: 24, 32: 48, 40: 56, 48: 64}}
                  vgg16: {by_gpu_memory_gib: {6: 32, 8: 40, 10: 24, 12: 48, 16: 96, 24: 48, 32: 192, 40: 224, 48: 256}}
                  alexnet: {by_gpu_memory_gib: {6: 256, 8: 384, 10: 448, 12: 512, 16: 768, 24: 896, 32: 1536, 40: 1792, 48: 2048}}
                  ssd300: {by_gpu_memory_gib: {6: 16, 8: 24, 10: 32, 12: 32, 16: 64, 24: 64, 32: 96, 40: 112, 48: 128}}
              tf32: *fp32
              fp16: &fp16
                by: model
                values:
                  resnet50: {by_gpu_memory_gib: {6: 64, 8: 48, 10: 48, 12: 128, 16: 192, 24: 96, 32: 384, 40: 448, 48: 512}}
                  resnet152: &deep_fp16 {by_gpu_memory_gib: {6: 32, 8: 32, 10: 32, 12: 64, 16: 128, 24: 64, 32: 192, 40: 200, 48: 256}}
                  resnet101: *deep_fp16
                  inception3: {by_gpu_memory_gib: {6: 64, 8: 24, 10: 24, 12: 128, 16: 192, 24: 48, 32: 384, 40: 360, 48: 512}}
                  inception4: {by_gpu_memory_gib: {6: 16, 8: 28, 10: 28, 12: 32, 16: 48, 24: 56, 32: 96, 40: 112, 48: 128}}
                  vgg16: {by_gpu_memory_gib: {6: 64, 8: 48, 10: 48, 12: 120, 16: 192, 24: 96, 32: 384, 40: 448, 48: 512}}
                  alexnet: {by_gpu_memory_gib: {6: 512, 8: 768, 10: 960, 12: 1024, 16: 1536, 24: 1920, 32: 3072, 40: 3584, 48: 4096}}
                  ssd300: {by_gpu_memory_gib: {6: 32, 8: 64, 10: 64, 12: 64, 16: 128, 24: 128, 32: 192, 40: 224, 48: 256}}
              bf16: *fp16
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, "{model}", --mode, "{mode}",
              --precision, "{precision}", --gpus, "{gpu_count}", --batch-size, "{batch_size}", --optimizer, sgd,
              --data, "{source}", "{distorting}", --steps, "{num_batches}", --warmup-steps, 10, --no-eval]

  - name: small
    only: {program: builtin, size: small}
    matrix: {framework: "{frameworks}", mode: "{modes}"}
    model: resnet50
    precision: fp32
    batch_size: 4
    gpus: 0
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, resnet50, --mode, "{mode}",
              --small, --batch-size, 4, --optimizer, sgd, --steps, 10, --warmup-steps, 1]
    timeout_s: 600

  - name: original
    only: {program: original, size: full, precision: [fp32, fp16]}
    matrix: {<<: *axes, variable_update: "{variable_updates}"}
    exclude: [*distorted_synthetic]
    framework: tensorflow
    <<: *conditions
    derived:
      interpreter: {by: tensorflow_python, values: {venv: "{venv}/bin/python3"}, default: "{tensorflow_python}"}
      xla_flags: {by: xla, values: {true: --tf_xla_auto_jit=2, false: ""}}
      devices:
        by: gpu_count
        values: {0: [--device=cpu, --local_parameter_device=cpu, --data_format=NHWC]}
        default: ["--num_gpus={gpu_count}", --all_reduce_spec=nccl]
      data_name: {by: model, values: {ssd300: coco}, default: imagenet}
      source: {by: data_mode, values: {syn: [], real: ["--data_dir={data_dir}"]}}
      distorting: {by: distortions, values: {true: [--nodistort_color_in_yiq], false: []}}
      by_precision: {by: precision, values: {fp32: [], fp16: [--use_fp16=True]}}
      by_mode: {by: mode, values: {train: [], inference: [--forward_only=True]}}
      briefly: [--num_batches=2]
      batch_size: *batch_size
    workdir: "{lambda}/benchmarks/scripts/tf_cnn_benchmarks"
    env: {TF_XLA_FLAGS: "{xla_flags}"}
    command: ["{interpreter}", -u, tf_cnn_benchmarks.py, --optimizer=sgd, "--model={model}",
              "{devices}", "--batch_size={batch_size}", "--variable_update={variable_update}",
              "--distortions={distortions}", "--num_batches={num_batches}", "--data_name={data_name}",
              "{source}", "{distorting}", "{by_precision}", "{by_mode}"]
    parser: tf_cnn_benchmarks
    may_diverge: true  # AlexNet's loss is NaN in Lambda's own logs.
