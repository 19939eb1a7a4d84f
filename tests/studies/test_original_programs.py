"""The arguments that the studies' scripts pass. docs/studies.md lists the deliberate differences."""

import re
import subprocess
from pathlib import Path

import pytest

from benchfleet.suite.job import Tuning
from benchfleet.suite.placeholders import fill_command
from benchfleet.trial.parsers.registry import make_parser
from tests.studies.studies import cases, docker_options, filled, original

ULIMITS = ["--ulimit memlock=-1", "--ulimit stack=67108864"]
NVIDIA, IPC = "--runtime=nvidia", "--ipc=host"
HOST_NETWORK = ["--init", "--network=host", IPC]
LAUNCH = "-m torch.distributed.launch"
NCF = "--data ../../data/cache/ml-20m --checkpoint{}dir ../../data/checkpoints/ -s 1 -e 1 -f 1 -b 64"
NCF_PYTORCH = f"python {LAUNCH} --nproc_per_node=1 --use_env ncf.py {NCF.format('_')}"
NCF_TENSORFLOW = f"mpirun -np 1 --allow-run-as-root python ncf.py --amp {NCF.format('-')}"
RESNET = "python ./launch.py --model resnet50 --precision AMP --mode benchmark_{} --platform DGX1V /imagenet"
MASK_CONFIG = "--amp --config-file configs/e2e_mask_rcnn_R_50_FPN_1x_1GPU.yaml"
TRANSFORMER_XL = (
    "LanguageModeling/Transformer-XL",
    [*HOST_NETWORK, "-v @:/workspace/transformer-xl"],
    "bash run_wt103_base.sh train 1",
    "bash run_wt103_base.sh eval 1",
)
# The folder, Docker's options (@ is that folder), and the commands to train and to infer.
GREEN_AI = {
    ("ssd", "PyTorch"): (
        "Detection/SSD",
        [NVIDIA, *ULIMITS, IPC, "-v @/coco:/coco"],
        "python ./main.py --backbone resnet50 --mode training --bs 8 --epochs 1 --seed 1 --amp --data /coco",
        "python ./main.py --backbone resnet50 --mode evaluation --checkpoint ./pre_train_model/epoch_0.pt "
        "--eval-batch-size 8 --epochs 1 --seed 1 --amp --data /coco",
    ),
    ("ssd", "TensorFlow"): (
        "Detection/SSD",
        [NVIDIA, *ULIMITS, IPC, "-v @/data:/data/coco2017_tfrecords", "-v @/checkpoints:/checkpoints"],
        "bash ./examples/SSD320_FP16_1GPU.sh",
        "bash ./examples/SSD320_evaluate.sh",
    ),
    ("gnmt", "PyTorch"): (
        "Translation/GNMT",
        [*HOST_NETWORK, "-v @:/workspace/gnmt"],
        f"python3 {LAUNCH} --nproc_per_node=1 train.py --seed 1 --train-global-batch-size 128",
        "python3 translate.py --model gnmt/model_best.pth --input data/wmt16_de_en/newstest2014.en "
        "--reference data/wmt16_de_en/newstest2014.de --output /tmp/output --batch-size 128 --tables",
    ),
    ("gnmt", "TensorFlow"): (
        "Translation/GNMT",
        [NVIDIA, "--shm-size=1g", *ULIMITS, "-v @:/workspace/gnmt"],
        "python nmt.py --output_dir=results --batch_size=128 --learning_rate=2e-3",
        "python nmt.py --mode=infer --output_dir=results --infer_batch_size=128 --learning_rate=2e-3",
    ),
    ("transformer_xl", "PyTorch"): TRANSFORMER_XL,
    ("transformer_xl", "TensorFlow"): TRANSFORMER_XL,
    ("ncf", "PyTorch"): (
        "Recommendation/NCF",
        [NVIDIA, IPC, "-v @/data:/data"],
        f"{NCF_PYTORCH} --mode train",
        f"{NCF_PYTORCH} --valid_batch_size 64 --mode test",
    ),
    ("ncf", "TensorFlow"): (
        "Recommendation/NCF",
        [NVIDIA, IPC, "-v @/data:/data"],
        f"{NCF_TENSORFLOW} --mode train",
        f"{NCF_TENSORFLOW} --mode test",
    ),
    ("resnet50", "PyTorch"): (
        "Classification/ConvNets",
        [NVIDIA, IPC, "-v @/imagenet:/imagenet"],
        f"{RESNET.format('training')} --epochs 4 -b 32 --prof 1851 --mixup 0.0 --workspace ./ "
        "--raport-file raport.json",
        f"{RESNET.format('inference')} --prof 100 --epochs 50 -b 32 --workspace ./ "
        "--raport-file inference.json",
    ),
    ("resnet50", "TensorFlow"): (
        "Classification/ConvNets",
        [NVIDIA, IPC, "-v @/imagenet:/data/tfrecords"],
        "bash resnet50v1.5/training/DGX1_RN50_AMP_90E.sh",
        "python main.py --mode=inference_benchmark --arch=resnet50 --num_iter=5000 --iter_unit batch "
        "--batch_size 32 --results_dir=./",
    ),
    ("mask_rcnn", "PyTorch"): (
        "Segmentation/MaskRCNN",
        [NVIDIA, "--shm-size=10g", *ULIMITS, IPC, "-v @/data:/datasets/data"],
        f"python {LAUNCH} tools/train_net.py --skip-test {MASK_CONFIG}",
        f"python {LAUNCH} tools/test_net.py {MASK_CONFIG}",
    ),
    ("mask_rcnn", "TensorFlow"): (
        "Segmentation/MaskRCNN",
        ["--shm-size=10g", *ULIMITS, "-v @/dataset/data:/data", "-v @/dataset/weights:/weights"],
        "python main.py train --epochs 1 --steps_per_epoch 1000 --amp --train_batch_size 4",
        "python main.py infer --amp --eval_samples 5000 --eval_batch_size 4",
    ),
}


@pytest.mark.parametrize(("model", "framework"), GREEN_AI)
def test_green_ai(model, framework):
    task, options, *commands = GREEN_AI[model, framework]
    folder = f"/x/{framework}/{task}".replace("TensorFlow/Segm", "TensorFlow2/Segm")
    context = f"{folder}/pytorch" if (model, framework) == ("mask_rcnn", "PyTorch") else folder
    clean_up = {"gnmt": ["rm -rf results"], "transformer_xl": ["rm -f data/wikitext-103/cache.pt"]}
    for mode, command in zip(("train", "inference"), commands, strict=True):
        case = original("green-ai", models=model, frameworks=framework, modes=mode, examples_dir="/x")
        assert filled(case, case.job.command) == command
        assert docker_options(case) == {"--tty", *(option.replace("@", folder) for option in options)}
        assert (filled(case, case.job.workdir), case.resources) == (folder, ["image"])
        assert filled(case, case.suite.resources["image"].build) == context
        assert [filled(case, after) for after in case.job.after] == clean_up.get(model, [])
        assert (case.settings.gpus, case.suite.cooldown.min_s) == (1, 60)
        assert case.suite.tuning == Tuning(cpu_governor="performance")


@pytest.mark.parametrize("model", ["lenet", "alexnet", "resnet"])
def test_cat(model):
    case = original("cat", models=model, global_batch_size=128, epochs=2, gpu_count=4, dataset="imagenette2")
    models = "{cat}/experiments/cat-tf/official-models-2.1.0"
    assert filled(case, case.job.command) == (
        f"{{venv}}/bin/python3 {models}/official/vision/image_classification/{model}_imagenet_main.py "
        "--train_epochs=2 --batch_size=128 --model_dir=/tmp/checkpointing "
        "--data_dir=/data/imagenet/imagenette2/tf_records --num_gpus=4"
    )
    env = {name: filled(case, text) for name, text in case.job.env.items()}
    assert env == {"PYTHONPATH": models, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    sampling = case.settings.sampling
    assert (case.settings.gpus, sampling.margin_before_s, sampling.margin_after_s) == (4, 10, 10)
    assert sorted(case.resources) == ["cat", "venv"] and case.suite.resources["venv"].fresh


def test_cat_for_a_few_steps_on_the_cpu():
    case = original("cat", gpu_count=0, steps=200)
    assert filled(case, case.job.command).split()[2:] == [
        *("--train_epochs=1", "--train_steps=200"),  # The program ignores its steps if it has more epochs.
        *("--batch_size=64", "--model_dir=/tmp/checkpointing"),
        *("--data_dir=/data/imagenet/imagenet2012/tf_records", "--num_gpus=0", "--data_format=channels_last"),
    ]
    assert case.settings.gpus == 0


def test_cats_tracers_are_told_of_the_folder_that_the_job_really_reads(tmp_path):
    (records := tmp_path / "a disk/imagenet2012/tf_records").mkdir(parents=True)
    (link := tmp_path / "it's linked").symlink_to("a disk")
    case = original("cat", dataset_dir=str(link))
    values = case.preview_values | {"trial_dir": str(tmp_path)}
    [before] = case.job.before
    subprocess.run(fill_command(before, values), cwd=filled(case, case.job.workdir, **values), check=True)
    _, whitelist = fill_command(["{whitelist}"], values)
    assert Path(whitelist).read_text() == f"{records.resolve()}\n"


def test_cats_tracers():
    whitelist = "--whitelist {trial_dir}/whitelist.txt"
    catbpf, catstrace = cases("cat", program="original", wrappers="catbpf,catstrace", parse_trace=True)
    wrappers = catbpf.suite.wrappers
    assert wrappers["catbpf"].root and wrappers["catstrace"].root
    assert filled(catbpf, wrappers["catbpf"].command) == f"catbpf --stats {whitelist} -log2file -c 4"
    assert filled(catstrace, wrappers["catstrace"].command) == (
        "strace -o {trial_dir}/strace.out -e trace=open,openat,read,pread64,write,pwrite64,accept,accept4,"
        "connect,socket,recv,recvfrom,recvmsg,send,sendto,sendmsg -tt -yy -f -s 262144"
    )
    parsing = f"catstrace --stats {whitelist} --input {{trial_dir}}/strace.out"
    assert [filled(case, case.job.after[0]) for case in (catbpf, catstrace)] == ["true", parsing]


@pytest.mark.parametrize("variant", ["compliance", "convergence_tuning"])
@pytest.mark.parametrize(
    ("batch_size", "gpus", "steps"),
    [
        (32, 1, "120000,160000,180000,200000,220000,240000"),
        (128, 1, "30000,40000,45000,46206,48055,50000,55000,60000"),
        (64, 8, "7500,10000,11250,12500,12707,13750,15000"),
        (128, 8, "3750,5000,5625,6250,6875,7500"),
    ],
)
def test_mlperf_ssd(batch_size, gpus, steps, variant):
    case = original("mlperf-ssd", setups=f"{batch_size}x{gpus}", variants=variant)
    epochs = ",".join(map(str, range(45, 61) if gpus == 1 else range(50, 71)))
    threads = {
        1: "--datasets_num_private_threads=15 --num_inter_threads=25",
        8: "--datasets_num_private_threads=100 --num_inter_threads=160 --variable_update=replicated "
        "--all_reduce_spec=nccl --gradient_repacking=2",
    }
    stop = "--stop_at_top_1_accuracy=0.212"
    when, ending = {
        "compliance": (f"steps={steps}", f"--ml_perf_compliance_logging {stop}"),
        "convergence_tuning": (
            f"epochs={epochs}",
            f"{stop} --summary_verbosity=1 --save_summaries_steps=100",
        ),
    }[variant]
    assert filled(case, case.job.command) == (
        "python {benchmarks}/scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py --model=ssd300 --data_name=coco "
        "--data_dir=/data/coco2017 --backbone_model_path=/data/resnet34/model.ckpt-28152 "
        "--optimizer=momentum --weight_decay=5e-4 --momentum=0.9 "
        f"--num_gpus={gpus} --batch_size={batch_size} "
        "--train_dir={trial_dir} --eval_dir={trial_dir}/eval --use_fp16 --xla_compile "
        f"--num_epochs={60 if gpus == 1 else 80} --num_eval_epochs=1.9 --num_warmup_batches=0 "
        "--loss_type_to_report=base_loss --single_l2_loss_op --compute_lr_on_cpu "
        f"--eval_during_training_at_specified_{when} --collect_eval_results_async {threads[gpus]} {ending}"
    )
    code = (f"-v {{{name}}}:{{{name}}}:ro" for name in ("benchmarks", "models", "cocoapi", "training"))
    assert docker_options(case) == {NVIDIA, "--tty", "-v {disk}:/data:ro", *code}
    assert case.job.env == {
        "PYTHONPATH": "{models}:{models}/research:{cocoapi}/PythonAPI:{training}/compliance"
    }
    assert (case.settings.gpus, case.settings.batch_size, case.settings.target_accuracy) == (
        gpus,
        batch_size,
        0.212,
    )


def test_mlperf_ssd_without_a_disk_reads_its_accuracy_from_the_output():
    case = original("mlperf-ssd", data_disk="none", variants="convergence_tuning")
    assert "disk" not in case.resources and "-v /data:/data:ro" in docker_options(case)
    [event] = make_parser(case.job.parser).parse(
        "Accuracy @ 1 = 0.2131 Accuracy @ 5 = 0.3794 [9472 examples]"
    )
    assert event.accuracy == 0.2131


@pytest.mark.parametrize(
    ("variables", "ending"),
    [
        ({}, "--distortions=false --num_batches=100 --data_name=imagenet"),
        (
            {"data_modes": "real", "distortions": "true", "precisions": "fp16", "modes": "inference"},
            "--distortions=true --num_batches=100 --data_name=imagenet "
            "--data_dir=/data/imagenet_mini --nodistort_color_in_yiq --use_fp16=True --forward_only=True",
        ),
        (
            {"models": "ssd300", "num_batches": 7},
            "--distortions=false --num_batches=7 --data_name=coco",
        ),
    ],
)
def test_lambda(variables, ending):
    variables = {"models": "vgg16", "precisions": "fp32", "modes": "train"} | variables
    case = original("lambda", gpu_indexes="2,3", gpu_counts=2, batch=48, **variables)
    assert filled(case, case.job.command) == (
        f"{{venv}}/bin/python3 -u tf_cnn_benchmarks.py --optimizer=sgd --model={variables['models']} "
        f"--num_gpus=2 --all_reduce_spec=nccl --batch_size=48 --variable_update=replicated {ending}"
    )
    assert case.job.workdir == "{lambda}/benchmarks/scripts/tf_cnn_benchmarks"
    assert (case.settings.gpus, case.settings.batch_size, case.suite.cooldown.min_s) == ([2, 3], 48, 10)
    assert filled(case, case.job.env["TF_XLA_FLAGS"]) == "--tf_xla_auto_jit=2"


def test_lambda_on_the_cpu_with_a_python_of_ones_own():
    one_case = {"models": "vgg16", "precisions": "fp32", "modes": "train", "batch": 2}
    case = original("lambda", gpu_counts=0, tensorflow_python="/opt/python", xla=False, **one_case)
    assert filled(case, case.job.command) == (
        "/opt/python -u tf_cnn_benchmarks.py --optimizer=sgd --model=vgg16 --device=cpu "
        "--local_parameter_device=cpu --data_format=NHWC --batch_size=2 --variable_update=replicated "
        "--distortions=false --num_batches=100 --data_name=imagenet"
    )
    assert (case.settings.gpus, case.resources) == (0, ["lambda"])
    assert filled(case, case.job.env["TF_XLA_FLAGS"]) == ""


@pytest.mark.parametrize("name", ["cat", "lambda"])
def test_an_original_that_has_run_keeps_the_code_and_packages_that_it_ran_with(name):
    case = cases(name, program="original")[0]
    repository, venv = (case.suite.resources[resource] for resource in (name, "venv"))
    assert sorted(case.resources) == [name, "venv"]
    assert re.fullmatch("[0-9a-f]{40}", filled(case, repository.revision))
    assert filled(case, [venv.python, *venv.venv]) == "python3.7 tensorflow==2.4.4 protobuf<3.21"


@pytest.mark.parametrize(
    ("precision", "memory_gib", "published"),
    [
        ("fp32", 24, [896, 112, 24, 48, 112, 48]),
        ("fp32", 48, [2048, 256, 64, 128, 256, 256]),
        ("fp16", 10, [960, 24, 28, 32, 48, 48]),
        ("fp16", 40, [3584, 360, 112, 200, 448, 448]),
    ],
)
def test_lambdas_batch_sizes(precision, memory_gib, published):
    planned = cases("lambda", program="original", precisions=precision, modes="train")
    rules = [case.settings.batch_size for case in sorted(planned, key=lambda case: case.settings.model)]
    assert [rule.by_gpu_memory_gib[memory_gib] for rule in rules] == published


def test_platforms():
    case = original("platforms", epochs=2, interval_s=30, data_ratio=0.5)
    command = "python benchmark.py --platform host --epochs 2 --interval 30 --data_ratio 0.5"
    assert filled(case, case.job.command) == command
    assert "-v {trial_dir}:/benchmark-GPU-platforms/results" in docker_options(case)
    assert (case.settings.gpus, case.settings.global_batch_size) == (None, 32)
    assert case.settings.sampling.health_interval_s == 30
