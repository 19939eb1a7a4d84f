# yaml-language-server: $schema=../suite.schema.json
name: cat
description: What tracing costs a training job, and what the job reads. Replaces train-official-model.sh of dsrhaslab/cat.
repetitions: 3
tables:
  - title: What each tracer costs
    note: An imported duration under `catstrace` includes the wait at the script's prompt, so go by its throughput.
    rows: [model, wrapper]
    metrics: [duration_s, throughput, gpu_energy_j]
    baseline: [wrapper=none]
    show: [mean, change_pct]
variables:
  program: {default: builtin, choices: [builtin, original], description: "benchfleet's workloads, or the study's programs."}
  size: {default: full, choices: [full, small], description: "small: a short built-in check on the CPU."}
  models: {default: [lenet], choices: [lenet, alexnet, resnet], description: "-m. resnet is ResNet-50."}
  global_batch_size: {default: 64, description: "-b. On all GPUs together."}
  epochs: {default: 10, description: "-e"}
  gpu_count: {default: 1, description: "-g. 0 is the CPU."}
  wrappers:
    default: [none]
    choices: [none, strace, bpftrace, catbpf, catstrace]
    description: "-d. none is vanilla. The last three need root."
  parse_trace: {default: false, description: Whether catstrace parses its trace after the trial.}
  margin_s: {default: 10, description: Telemetry before and after the job.}
  frameworks: {default: [pytorch], choices: [pytorch, jax, tensorflow], description: Built-in only.}
  data: {default: synthetic, description: "Built-in only. synthetic, or a folder of images."}
  dataset: {default: imagenet2012, choices: [imagenet2012, imagenette2], description: Original only. -s is imagenette2.}
  dataset_dir: {default: /data/imagenet, description: Original only. Holds DATASET/tf_records.}
  checkpoint_dir: {default: /tmp/checkpointing, description: Original only.}
  steps: {default: 0, description: "Original only. Unless 0, one epoch of this many steps. A throughput needs 200."}
  revision: {default: 960895f8a841210e8e068861ccb6658a7a9a440b, description: Original only. Of dsrhaslab/cat.}
  venv_python: {default: python3.7, description: Original only. The Python of the virtual environment.}
  tensorflow: {default: tensorflow==2.4.4, description: Original only. As pip takes it.}
resources:
  cat: {repository: "https://github.com/dsrhaslab/cat.git", revision: "{revision}"}
  venv:
    # A TensorFlow of that time allows later versions of protobuf, but fails to import with them.
    venv: ["{tensorflow}", protobuf<3.21]
    python: "{venv_python}"
    fresh: true
wrappers:
  strace: {paths: ["{data_dir}"]}
  catbpf: {command: [catbpf, --stats, "{whitelist}", -log2file, -c, 4], root: true}
  # The study's own options, which write the whole trace to disk. `strace` above keeps only a summary.
  catstrace:
    command: [strace, -o, "{trial_dir}/strace.out", -e,
              "trace=open,openat,read,pread64,write,pwrite64,accept,accept4,connect,socket,recv,recvfrom,recvmsg,send,sendto,sendmsg",
              -tt, -yy, -f, -s, 262144]
    root: true
jobs:
  - name: builtin
    only: {program: builtin, size: full}
    matrix: {model: "{models}", framework: "{frameworks}", wrapper: "{wrappers}"}
    mode: train
    precision: fp32
    derived:
      workload: {by: model, values: {resnet: resnet50}, default: "{model}"}
      data_dir: {by: data, values: {synthetic: ""}, default: "{data}"}
      whitelist: []
      parsing: &parsing
        by: wrapper
        values:
          catstrace:
            by: parse_trace
            values: {true: [catstrace, --stats, "{whitelist}", --input, "{trial_dir}/strace.out"], false: ["true"]}
        default: ["true"]
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, "{workload}", --data, "{data}",
              --global-batch-size, "{global_batch_size}", --epochs, "{epochs}", --gpus, "{gpu_count}"]
    data: ["{data}"]
    <<: &traced
      sampling: {margin_before_s: "{margin_s}", margin_after_s: "{margin_s}"}
      workdir: "{trial_dir}"
      after: [["{parsing}"]]
      keep: [.]

  - name: small
    only: {program: builtin, size: small}
    matrix: {framework: "{frameworks}", wrapper: "{wrappers}"}
    model: lenet
    mode: train
    precision: fp32
    global_batch_size: 64
    gpus: 0
    derived: {data_dir: "", whitelist: []}
    command: ["{python}", "{workloads}/train.py", --framework, "{framework}", --model, lenet, --data, digits,
              --global-batch-size, 64, --epochs, 3]
    workdir: "{trial_dir}"
    timeout_s: 600

  - name: original
    only: {program: original, size: full}
    matrix: {model: "{models}", wrapper: "{wrappers}"}
    framework: tensorflow
    mode: train
    derived:
      code: "{cat}/experiments/cat-tf/official-models-2.1.0"
      data_dir: "{dataset_dir}/{dataset}/tf_records"
      whitelist: [--whitelist, "{trial_dir}/whitelist.txt"]
      parsing: *parsing
      layout: {by: gpu_count, values: {0: [--data_format=channels_last]}, default: []}
      length: {by: steps, values: {0: ["--train_epochs={epochs}"]}, default: [--train_epochs=1, "--train_steps={steps}"]}
    # The study's own whitelists name its authors' folders, so with them the tracers would see none of the data.
    before: [[sh, -c, 'realpath -- "$1" > whitelist.txt', sh, "{data_dir}"]]
    env: {PYTHONPATH: "{code}", TF_FORCE_GPU_ALLOW_GROWTH: true}
    command: ["{venv}/bin/python3", "{code}/official/vision/image_classification/{model}_imagenet_main.py",
              "{length}", "--batch_size={global_batch_size}", "--model_dir={checkpoint_dir}",
              "--data_dir={data_dir}", "--num_gpus={gpu_count}", "{layout}"]
    parser: tf_official
    may_diverge: true  # Its AlexNet has 17 outputs, and on a GPU a label beyond them makes the loss NaN.
    data: ["{data_dir}"]
    <<: *traced
