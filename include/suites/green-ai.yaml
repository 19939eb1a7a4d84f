# yaml-language-server: $schema=../suite.schema.json
name: green-ai
description: Time and energy of six models in PyTorch and TensorFlow. Replaces run.sh of stefanos1316/ICSE_2022_artifact.
repetitions: 10
tuning: {cpu_governor: performance}
tables:
  - title: Time and energy by framework
    note: A trial's duration and energy are of its whole process, with its start and any compiling.
    rows: [mode, model]
    columns: [framework]
    metrics: [duration_s, gpu_energy_j, cpu_energy_j, dram_energy_j]
    baseline: [framework]
    show: [mean, ratio, p_value, p_adjusted, a12, outcome]
    ignore: [job, ssd_checkpoint]  # Most of the originals have a job for each framework.
variables:
  program: {default: builtin, choices: [builtin, original], description: "benchfleet's workloads, or the study's programs."}
  size: {default: full, choices: [full, small], description: "small: a short built-in check on the CPU."}
  modes: {default: [train], choices: [train, inference], description: -t}
  models:
    default: &models [ssd, gnmt, transformer_xl, ncf, resnet50, mask_rcnn]
    choices: *models
  frameworks:
    default: [PyTorch, TensorFlow]
    choices: [PyTorch, TensorFlow, JAX]
    description: Built-in TensorFlow and JAX run through Keras. The originals have no JAX.
  rest_s: {default: 60, description: The least rest between trials.}
  precisions: {default: [fp16], choices: [fp32, tf32, fp16, bf16], description: Built-in only.}
  steps: {default: 1000, description: Built-in only.}
  data: {default: synthetic, description: "Built-in only. synthetic, or a folder with an entry named after each model."}
  examples_dir:
    default: /opt/DeepLearningExamples
    description: Original only. The checkout that the study's playbook has patched and filled with data.
  ssd_checkpoint: {default: ./pre_train_model/epoch_0.pt, description: Original only. For PyTorch SSD's inference.}
resources:
  image: {build: "{context}"}
jobs:
  - &builtin
    name: builtin
    only: {program: builtin, size: full, model: [gnmt, transformer_xl, ncf, resnet50]}
    matrix: {model: "{models}", framework: "{frameworks}", mode: "{modes}", precision: "{precisions}"}
    gpus: 1
    cooldown: {min_s: "{rest_s}"}
    derived:
      engine: &engine {by: framework, values: {PyTorch: pytorch, TensorFlow: tensorflow, JAX: jax}}
      workload:
        by: model
        values: {ssd: ssd300-resnet34, transformer_xl: transformer-xl, mask_rcnn: maskrcnn}
        default: "{model}"
      batch_size: {by: model, values: {ssd: 8, gnmt: 128, transformer_xl: 32, ncf: 64, resnet50: 32, mask_rcnn: 4}}
      source: {by: data, values: {synthetic: synthetic}, default: "{data}/{model}"}
    command: ["{python}", "{workloads}/train.py", --framework, "{engine}", --model, "{workload}", --mode, "{mode}",
              --precision, "{precision}", --batch-size, "{batch_size}", --data, "{source}", --steps, "{steps}",
              --seed, 1, --no-eval, --gpus, 1]

  # Under the name `builtin`, these would continue the histories of other detectors.
  - <<: *builtin
    name: builtin-detectors
    only: {program: builtin, size: full, model: [ssd, mask_rcnn]}

  - name: small
    only: {program: builtin, size: small}
    matrix: {framework: "{frameworks}", mode: "{modes}"}
    model: ncf
    precision: fp32
    batch_size: 64
    gpus: 0
    tuning: {}
    derived: {engine: *engine}
    command: ["{python}", "{workloads}/train.py", --framework, "{engine}", --model, ncf, --mode, "{mode}", --small,
              --batch-size, 64, --steps, 100, --seed, 1]
    timeout_s: 600

  # The original programs. `folder` is where the script stands when it runs one, and `context` is what it builds.
  - name: original-ssd-pytorch
    <<: &original
      matrix: {model: "{models}", framework: "{frameworks}", mode: "{modes}"}
      gpus: 1
      cooldown: {min_s: "{rest_s}"}
      workdir: "{folder}"
    only: {program: original, size: full, model: ssd, framework: PyTorch}
    precision: fp16
    batch_size: 8
    derived:
      folder: "{examples_dir}/PyTorch/Detection/SSD"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [--mode, training, --bs, 8]
          inference: [--mode, evaluation, --checkpoint, "{ssd_checkpoint}", --eval-batch-size, 8]
    command: [python, ./main.py, --backbone, resnet50, "{by_mode}", --epochs, 1, --seed, 1, --amp, --data, /coco]
    container:
      <<: &nvidia {image: "{image}", runtime: nvidia, tty: true}
      mounts: ["{folder}/coco:/coco"]
      ipc: host
      ulimits: &ulimits {memlock: -1, stack: 67108864}

  - name: original-ssd-tensorflow
    <<: *original
    only: {program: original, size: full, model: ssd, framework: TensorFlow}
    derived:
      folder: "{examples_dir}/TensorFlow/Detection/SSD"
      context: "{folder}"
      script: {by: mode, values: {train: ./examples/SSD320_FP16_1GPU.sh, inference: ./examples/SSD320_evaluate.sh}}
    command: [bash, "{script}"]
    container:
      <<: *nvidia
      mounts: ["{folder}/data:/data/coco2017_tfrecords", "{folder}/checkpoints:/checkpoints"]
      ipc: host
      ulimits: *ulimits

  - name: original-gnmt-pytorch
    <<: *original
    only: {program: original, size: full, model: gnmt, framework: PyTorch}
    global_batch_size: 128
    derived:
      folder: "{examples_dir}/PyTorch/Translation/GNMT"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [-m, torch.distributed.launch, --nproc_per_node=1, train.py, --seed, 1, --train-global-batch-size, 128]
          inference: [translate.py, --model, gnmt/model_best.pth, --input, data/wmt16_de_en/newstest2014.en,
                      --reference, data/wmt16_de_en/newstest2014.de, --output, /tmp/output, --batch-size, 128, --tables]
    command: [python3, "{by_mode}"]
    after: [[rm, -rf, results]]
    container:
      <<: &on_host_network {image: "{image}", tty: true, init: true, network: host, ipc: host}
      mounts: ["{folder}:/workspace/gnmt"]

  - name: original-gnmt-tensorflow
    <<: *original
    only: {program: original, size: full, model: gnmt, framework: TensorFlow}
    global_batch_size: 128
    derived:
      folder: "{examples_dir}/TensorFlow/Translation/GNMT"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [--output_dir=results, --batch_size=128]
          inference: [--mode=infer, --output_dir=results, --infer_batch_size=128]
    command: [python, nmt.py, "{by_mode}", --learning_rate=2e-3]
    after: [[rm, -rf, results]]
    container: {<<: *nvidia, mounts: ["{folder}:/workspace/gnmt"], shm_size: 1g, ulimits: *ulimits}

  - name: original-transformer_xl
    <<: *original
    only: {program: original, size: full, model: transformer_xl, framework: [PyTorch, TensorFlow]}
    derived:
      folder: "{examples_dir}/{framework}/LanguageModeling/Transformer-XL"
      context: "{folder}"
      by_mode: {by: mode, values: {train: train, inference: eval}}
    command: [bash, run_wt103_base.sh, "{by_mode}", 1]
    after: [[rm, -f, data/wikitext-103/cache.pt]]
    container: {<<: *on_host_network, mounts: ["{folder}:/workspace/transformer-xl"]}

  - name: original-ncf
    <<: *original
    only: {program: original, size: full, model: ncf, framework: [PyTorch, TensorFlow]}
    batch_size: 64
    derived:
      folder: "{examples_dir}/{framework}/Recommendation/NCF"
      context: "{folder}"
      launch:
        by: framework
        values:
          PyTorch: [python, -m, torch.distributed.launch, --nproc_per_node=1, --use_env, ncf.py,
                    --data, ../../data/cache/ml-20m, --checkpoint_dir]
          TensorFlow: [mpirun, -np, 1, --allow-run-as-root, python, ncf.py, --amp,
                       --data, ../../data/cache/ml-20m, --checkpoint-dir]
      by_mode:
        by: mode
        values:
          train: [--mode, train]
          inference:
            by: framework
            values: {PyTorch: [--valid_batch_size, 64, --mode, test], TensorFlow: [--mode, test]}
    command: ["{launch}", ../../data/checkpoints/, -s, 1, -e, 1, -f, 1, -b, 64, "{by_mode}"]
    container: {<<: *nvidia, mounts: ["{folder}/data:/data"], ipc: host}

  - name: original-resnet50-pytorch
    <<: *original
    only: {program: original, size: full, model: resnet50, framework: PyTorch}
    precision: fp16
    batch_size: 32
    derived:
      folder: "{examples_dir}/PyTorch/Classification/ConvNets"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [--mode, benchmark_training, --platform, DGX1V, /imagenet, --epochs, 4, -b, 32, --prof, 1851,
                  --mixup, 0.0, --workspace, ./, --raport-file, raport.json]
          inference: [--mode, benchmark_inference, --platform, DGX1V, /imagenet, --prof, 100, --epochs, 50, -b, 32,
                      --workspace, ./, --raport-file, inference.json]
    command: [python, ./launch.py, --model, resnet50, --precision, AMP, "{by_mode}"]
    container: {<<: *nvidia, mounts: ["{folder}/imagenet:/imagenet"], ipc: host}

  - name: original-resnet50-tensorflow
    <<: *original
    only: {program: original, size: full, model: resnet50, framework: TensorFlow}
    derived:
      folder: "{examples_dir}/TensorFlow/Classification/ConvNets"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [bash, resnet50v1.5/training/DGX1_RN50_AMP_90E.sh]
          inference: [python, main.py, --mode=inference_benchmark, --arch=resnet50, --num_iter=5000,
                      --iter_unit, batch, --batch_size, 32, --results_dir=./]
    command: ["{by_mode}"]
    container: {<<: *nvidia, mounts: ["{folder}/imagenet:/data/tfrecords"], ipc: host}

  - name: original-mask_rcnn-pytorch
    <<: *original
    only: {program: original, size: full, model: mask_rcnn, framework: PyTorch}
    precision: fp16
    derived:
      folder: "{examples_dir}/PyTorch/Segmentation/MaskRCNN"
      context: "{folder}/pytorch"
      by_mode: {by: mode, values: {train: [tools/train_net.py, --skip-test], inference: [tools/test_net.py]}}
    command: [python, -m, torch.distributed.launch, "{by_mode}", --amp,
              --config-file, configs/e2e_mask_rcnn_R_50_FPN_1x_1GPU.yaml]
    container: {<<: *nvidia, mounts: ["{folder}/data:/datasets/data"], shm_size: 10g, ipc: host, ulimits: *ulimits}

  - name: original-mask_rcnn-tensorflow
    <<: *original
    only: {program: original, size: full, model: mask_rcnn, framework: TensorFlow}
    precision: fp16
    batch_size: 4
    derived:
      folder: "{examples_dir}/TensorFlow2/Segmentation/MaskRCNN"
      context: "{folder}"
      by_mode:
        by: mode
        values:
          train: [train, --epochs, 1, --steps_per_epoch, 1000, --amp, --train_batch_size, 4]
          inference: [infer, --amp, --eval_samples, 5000, --eval_batch_size, 4]
    command: [python, main.py, "{by_mode}"]
    container:
      image: "{image}"
      tty: true
      mounts: ["{folder}/dataset/data:/data", "{folder}/dataset/weights:/weights"]
      shm_size: 10g
      ulimits: *ulimits
