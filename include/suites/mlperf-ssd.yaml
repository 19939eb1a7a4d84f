# yaml-language-server: $schema=../suite.schema.json
name: mlperf-ssd
description: SSD300's time to an accuracy, on COCO or a generated set. Replaces vm_mlperf_ssd_code_setup.sh of haoyuz/gce-scripts.
repetitions: 5
tables:
  - title: The score by MLPerf's rule
    note: >-
      A score that benchfleet measured is no MLPerf result. It is the mean of the runs without the fastest and the
      slowest. Compare imported ones only within a version: the target changed in v0.6, and from v2.0 the model is RetinaNet.
    rows: [job, host]
    metrics: [score_minutes, score_energy_j, score_gpu_energy_j, time_to_target_s, system_energy_j]
variables:
  program: {default: builtin, choices: [builtin, original], description: "benchfleet's workloads, or the study's programs."}
  size: {default: full, choices: [full, small], description: "small: a short built-in check on the CPU."}
  setups: {default: [128x1], choices: [128x1, 64x8, 32x1, 128x8], description: The batch per GPU × the GPUs.}
  variants:
    default: [compliance]
    choices: [compliance, convergence_tuning]
    description: compliance evaluates at given steps and writes an MLPerf log. convergence_tuning evaluates at given epochs.
  target_accuracy: {default: 0.212, description: "COCO box mAP. On the generated set it is 0.5 by default."}
  epochs: {default: 0, description: "The most to train. 0 is 60 on one GPU and 80 on eight."}
  eval_steps: {default: "", description: "For compliance, such as 30000,40000. By default the script's."}
  eval_epochs: {default: "", description: "For convergence_tuning, such as 45,50. By default the script's."}
  data:
    default: /data/coco2017
    description: >-
      Built-in only. COCO's images and annotations, or generated: a small set of shapes, with one setup and schedule of
      its own. That is no MLPerf result.
  backbone_weights: {default: "", description: Built-in only. torchvision's ResNet-34 state dict.}
  learning_rate: {default: 0.0, description: "Built-in only. 0 is the study's: 0.001 for each 32 images of the global batch."}
  data_disk: {default: /dev/sdb, description: "Original only. Mounted read-only as /data; none uses data_dir."}
  data_dir: {default: /data, description: Original only. Holds coco2017 and resnet34 where data_disk is none.}
  image: {default: "gcr.io/google.com/tensorflow-performance/mlperf/ssd:latest", description: Original only.}
  registry_connection: {default: "", description: Original only. The Airflow Connection with the image's login.}
  build_python: {default: python, description: "Original only. Builds pycocotools, so it needs Cython and the image's version."}
  benchmarks_revision: {default: HEAD, description: Original only. Of tensorflow/benchmarks.}
  models_revision: {default: HEAD, description: Original only. Of tensorflow/models.}
  cocoapi_revision: {default: HEAD, description: Original only. Of cocodataset/cocoapi.}
  training_revision: {default: HEAD, description: Original only. Of mlperf/training.}
resources:
  disk: {disk: "{data_disk}"}
  ssd_image: {image: "{image}", registry_connection: "{registry_connection}"}
  benchmarks: {repository: "https://github.com/tensorflow/benchmarks.git", revision: "{benchmarks_revision}"}
  training: {repository: "https://github.com/mlperf/training.git", revision: "{training_revision}"}
  models_source: {repository: "https://github.com/tensorflow/models.git", revision: "{models_revision}"}
  cocoapi_source: {repository: "https://github.com/cocodataset/cocoapi.git", revision: "{cocoapi_revision}"}
  models:
    copy_from: "{models_source}"
    steps:
      - [wget, -O, protobuf.zip, "https://github.com/google/protobuf/releases/download/v3.0.0/protoc-3.0.0-linux-x86_64.zip"]
      - [unzip, -o, protobuf.zip, -d, research]
      - [sh, -c, "cd research && ./bin/protoc object_detection/protos/*.proto --python_out=."]
  cocoapi:
    copy_from: "{cocoapi_source}"
    steps:
      - [env, -C, PythonAPI, "{build_python}", setup.py, build_ext, --inplace]
      - [rm, -rf, PythonAPI/build]
jobs:
  - name: builtin
    only: {program: builtin, size: full}
    exclude: [{data: generated}]
    # The backbone is part of a case, so that another model never continues this one's history.
    matrix: {setup: "{setups}", variant: "{variants}", backbone: [resnet34]}
    framework: pytorch
    <<: &labels {model: ssd, mode: train, precision: fp16}
    derived:
      <<: &by_setup
        gpu_count: {by: setup, values: {128x1: 1, 32x1: 1, 64x8: 8, 128x8: 8}}
        batch_size: {by: setup, values: {128x1: 128, 32x1: 32, 64x8: 64, 128x8: 128}}
        most_epochs: {by: epochs, values: {0: {by: gpu_count, values: {1: 60, 8: 80}}}, default: "{epochs}"}
        evaluate_at:
          by: variant
          values:
            compliance:
              by: eval_steps
              default: "{eval_steps}"
              values:
                "":
                  by: setup
                  values:
                    32x1: "120000,160000,180000,200000,220000,240000"
                    128x1: "30000,40000,45000,46206,48055,50000,55000,60000"
                    64x8: "7500,10000,11250,12500,12707,13750,15000"
                    128x8: "3750,5000,5625,6250,6875,7500"
            convergence_tuning:
              by: eval_epochs
              default: "{eval_epochs}"
              values:
                "":
                  by: gpu_count
                  values:
                    1: "45,46,47,48,49,50,51,52,53,54,55,56,57,58,59,60"
                    8: "50,51,52,53,54,55,56,57,58,59,60,61,62,63,64,65,66,67,68,69,70"
      evaluation: {by: variant, values: {compliance: --eval-steps, convergence_tuning: --eval-epochs}}
      # The rate rises for five epochs, and falls tenfold after 160,000 and 200,000 batches of 32 images.
      schedule:
        by: setup
        values:
          32x1: [--lr-warmup-steps, 18482, --lr-decay-steps, "160000,200000"]
          128x1: [--lr-warmup-steps, 4620, --lr-decay-steps, "40000,50000"]
          64x8: [--lr-warmup-steps, 1155, --lr-decay-steps, "10000,12500"]
          128x8: [--lr-warmup-steps, 577, --lr-decay-steps, "5000,6250"]
      peak_rate:
        by: learning_rate
        values: {0: {by: setup, values: {32x1: 0.001, 128x1: 0.004, 64x8: 0.016, 128x8: 0.032}}}
        default: "{learning_rate}"
      pretrained: {by: backbone_weights, values: {"": []}, default: [--backbone-weights, "{backbone_weights}"]}
    command: ["{python}", "{workloads}/train.py", --framework, pytorch, --model, "ssd300-{backbone}", --precision, fp16,
              --data, "{data}", --distortions, "{pretrained}", --gpus, "{gpu_count}", --batch-size, "{batch_size}",
              --optimizer, momentum, --weight-decay, 5e-4, --learning-rate, "{peak_rate}", "{schedule}",
              --epochs, "{most_epochs}", "{evaluation}", "{evaluate_at}",
              --target-accuracy, "{target_accuracy}", --seed, "{repetition}", --mlperf-log, "{trial_dir}/result.txt"]
    keep: [result.txt]
    data: ["{data}"]

  # From random weights, with the schedule and evaluations of 32x1 in a 400th of the steps.
  - &generated
    name: generated-no-mlperf-result
    only: {program: builtin, size: full, data: generated}
    matrix: {backbone: [resnet34]}
    variables: {target_accuracy: 0.5}
    framework: pytorch
    <<: *labels
    batch_size: 32
    gpus: 1
    derived: {by_size: [--gpus, 1, --eval-steps, "300,400,450,500,550,600"]}
    command: ["{python}", "{workloads}/train.py", --framework, pytorch, --model, "ssd300-{backbone}", "{by_size}",
              --precision, "{precision}", --data, generated, --batch-size, "{batch_size}", --optimizer, momentum,
              --weight-decay, 5e-4, --learning-rate, 0.001, --lr-warmup-steps, 46, --lr-decay-steps, "400,500",
              --epochs, 20, --steps, 30, --target-accuracy, "{target_accuracy}",
              --seed, "{repetition}", --mlperf-log, "{trial_dir}/result.txt"]
    keep: [result.txt]

  - <<: *generated
    name: small
    only: {program: builtin, size: small}
    precision: fp32
    batch_size: 8
    gpus: 0
    derived: {by_size: [--small]}
    timeout_s: 600

  - name: original-compliance
    only: {program: original, size: full, variant: compliance}
    parser: mlperf
    <<: &original
      <<: *labels
      matrix: {setup: "{setups}", variant: "{variants}"}
      framework: tensorflow
      derived:
        <<: *by_setup
        data_root: {by: data_disk, values: {none: "{data_dir}"}, default: "{disk}"}
        evaluation: {by: variant, values: {compliance: steps, convergence_tuning: epochs}}
        by_gpu_count:
          by: gpu_count
          values:
            1: [--datasets_num_private_threads=15, --num_inter_threads=25]
            8: [--datasets_num_private_threads=100, --num_inter_threads=160, --variable_update=replicated,
                --all_reduce_spec=nccl, --gradient_repacking=2]
        by_variant:
          by: variant
          values:
            compliance: [--ml_perf_compliance_logging, "--stop_at_top_1_accuracy={target_accuracy}"]
            convergence_tuning: ["--stop_at_top_1_accuracy={target_accuracy}", --summary_verbosity=1,
                                 --save_summaries_steps=100]
      env: {PYTHONPATH: "{models}:{models}/research:{cocoapi}/PythonAPI:{training}/compliance"}
      command: [python, "{benchmarks}/scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py", --model=ssd300, --data_name=coco,
                --data_dir=/data/coco2017, --backbone_model_path=/data/resnet34/model.ckpt-28152,
                --optimizer=momentum, --weight_decay=5e-4, --momentum=0.9, "--num_gpus={gpu_count}",
                "--batch_size={batch_size}", "--train_dir={trial_dir}", "--eval_dir={trial_dir}/eval", --use_fp16,
                --xla_compile, "--num_epochs={most_epochs}", --num_eval_epochs=1.9, --num_warmup_batches=0,
                --loss_type_to_report=base_loss, --single_l2_loss_op, --compute_lr_on_cpu,
                "--eval_during_training_at_specified_{evaluation}={evaluate_at}", --collect_eval_results_async,
                "{by_gpu_count}", "{by_variant}"]
      container:
        image: "{ssd_image}"
        runtime: nvidia
        tty: true
        mounts: ["{data_root}:/data:ro", "{benchmarks}:{benchmarks}:ro", "{models}:{models}:ro",
                 "{cocoapi}:{cocoapi}:ro", "{training}:{training}:ro"]

  - name: original-convergence_tuning
    only: {program: original, size: full, variant: convergence_tuning}
    parser: {name: regex, pattern: 'Accuracy @ 1 = (?P<accuracy>[0-9.]+)'}
    keep: ["**/events.out.tfevents.*"]
    <<: *original
