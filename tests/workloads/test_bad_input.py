import pytest


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("lenet --gpus 99", "--gpus 99, but PyTorch"),
        ("resnet18", "invalid choice"),
        ("vgg16 --framework jax", "vgg16 needs --framework pytorch"),
        ("lenet --batch-size 0", "whole number of 1 or more"),
        ("lenet --batch-size 8 --global-batch-size 8", "not allowed with"),
        ("lenet --gpus 3 --global-batch-size 32", "doesn't divide among 3"),
        ("lenet --precision tf32", "needs --gpus"),
        ("lenet --compile", "suits the llm models"),
        ("llm-tiny --compile --warmup-steps 0", "compiling would be timed"),
        ("lenet --learning-rate nan", "not a number of 0 or more"),
        ("lenet --target-accuracy 75", "at most 1"),
        ("lenet --distortions", "needs image files"),
        ("lenet --data-fraction 0.5", "needs real data"),
        ("lenet --data nowhere", "a path that exists"),
        ("lenet --data generated", "suits detectors"),
        ("ssd300-resnet34 --framework jax --backbone-weights resnet34.pt", "for detectors in PyTorch"),
        ("lstm --data digits", "suits image classifiers"),
        ("lenet --data digits --batch-size 5000", "fewer than one batch of 5000"),
        ("lenet --steps 5 --eval-steps 6", "the run ends at step 5"),
        ("lenet --mode inference --target-accuracy 0.5", "need --mode train"),
        ("lenet --mlperf-log log.txt", "needs --target-accuracy"),
        ("lenet --save-weights nowhere/lenet.pt", "a folder that exists"),
    ],
)
def test_bad_flags_exit_2_with_the_cause(pytorch, flags, cause):
    run = pytorch(flags)
    assert run.code == 2
    assert cause in run.errors


@pytest.mark.parametrize(
    ("model", "content", "cause"),
    [
        ("lenet", "", "no images in class folders"),
        ("ssd300", "", "not in COCO's layout"),
        ("ncf", "1,2,3\n", "names no column userId"),
        ("ncf", "user,item,timestamp\n1,2,3\n1,2\n", "line 3: 2 of 3 columns"),
        ("ncf", "user,item,timestamp\n1,2,soon\n", "line 2: 'soon'"),
        ("ncf", "user,item,timestamp\n", "has 0 items"),
        ("lstm", "label,text\n1,good\n1,fine\n", "1 different labels"),
        ("lstm", "", "names no column label"),
        ("gnmt", "a\tb\nno tab\n", "line 2"),
        ("gnmt", "", "too few to split"),
        ("transformer-xl", "a few words\n", "too few to hold out"),
    ],
)
def test_bad_data_exits_2_with_the_cause(pytorch, tmp_path, model, content, cause):
    (tmp_path / "data.txt").write_text(content)
    run = pytorch(f"{model} --small --data", tmp_path / "data.txt")
    assert run.code == 2
    assert cause in run.errors
