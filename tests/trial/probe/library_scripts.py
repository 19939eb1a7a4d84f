"""Scripts of Transformers and Lightning, and for several ranks. `forking.py` says how they are run."""

import itertools
import os
import sys
from pathlib import Path

import lightning
import torch
import transformers.models.gpt2.modeling_gpt2
from forking import DEVICE, main, script, told
from lightning.pytorch.tuner import Tuner
from torch import distributed
from torch.utils.data import DataLoader
from torch_scripts import BATCH, ids, inputs, loss_of, mlp, rows, train
from transformers import Trainer, TrainingArguments

ON_CPU = {"devices": ["cpu"], "ranks": 2}
# A machine may have only one GPU, which NCCL gives to only one rank.
ANYWHERE = {"ranks": 2 if DEVICE == "cpu" else 1}


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=48, n_positions=32, vocab_size=100, attn_pdrop=0)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


@script(stop_after_steps=8)
def hugging_face():
    text, mask = torch.arange(32), (torch.arange(32) < 20).long()
    arguments = TrainingArguments(
        "saved",
        max_steps=100_000,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        report_to=[],
        use_cpu=DEVICE == "cpu",
    )
    data = [{"input_ids": text, "labels": text, "attention_mask": mask}] * 60
    Trainer(gpt2(), arguments, train_dataset=data).train()


@script(apply=["loader", "bf16"])
def hugging_face_with_speedups():
    """Its evaluation set is the longer, so the second loader gets more workers than the first."""
    os.sched_getaffinity = lambda _: {0, 1, 2}
    options = {"eval_strategy": "steps", "eval_steps": 6, "report_to": [], "use_cpu": DEVICE == "cpu"}
    arguments = TrainingArguments("saved", max_steps=8, **options)
    data = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}]
    Trainer(gpt2(), arguments, train_dataset=data * 64, eval_dataset=data * 96).train()


@script()
def mixture_of_experts():
    config = transformers.MixtralConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    model = transformers.MixtralForCausalLM(config).to(DEVICE, torch.bfloat16)
    train(model, 6, ([ids(2, 16)] for _ in itertools.count()), lambda text: model(input_ids=text).logits)


@script("inference")
def generates():
    model = gpt2().eval()
    for _ in range(6):
        text = model.generate(ids(3, 10), max_new_tokens=7, min_new_tokens=7, do_sample=True, pad_token_id=0)
        loss_of(text)


@script("inference")
def generates_until_the_end():
    """The first row ends at its third new token, and is padded from there."""

    def steer(text, scores):
        scores[:, 0] = -torch.inf
        scores[0, 0] = 1e9 if text.shape[1] == 12 else -torch.inf
        return scores

    model = gpt2().eval()
    for _ in range(6):
        model.generate(ids(3, 10), max_new_tokens=7, logits_processor=[steer], pad_token_id=0)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batch_size, self.lr = mlp(), BATCH, 0.01

    def training_step(self, batch):
        return loss_of(self.net(batch[0]))

    def validation_step(self, batch):
        self.net(batch[0])

    def train_dataloader(self):
        return DataLoader(rows(10 * self.batch_size), self.batch_size, num_workers=2 * (DEVICE == "cuda"))

    def val_dataloader(self):
        return DataLoader(rows(50), 50)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def trainer(**options):
    return lightning.Trainer(
        accelerator=DEVICE, devices=1, logger=False, enable_progress_bar=False, **options
    )


@script()
def lightning_for_three_epochs():
    trainer(max_epochs=3, accumulate_grad_batches=2).fit(Classifier())


@script(stop_after_steps=12)
def tuner_before_fit():
    model, fitting = Classifier(), trainer(max_steps=100_000, enable_checkpointing=False)
    model.batch_size = 2
    Tuner(fitting).lr_find(model, num_training=20, early_stop_threshold=None, update_attr=False)
    Tuner(fitting).scale_batch_size(model, init_val=2, max_trials=2)
    model.batch_size = 64
    fitting.fit(model)


def join_group():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "gloo" if DEVICE == "cpu" else "nccl"
    distributed.init_process_group(backend, Path("store").absolute().as_uri(), rank=rank, world_size=ranks)
    return rank


@script(**ANYWHERE)
def fully_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join_group()
    mesh, model = init_device_mesh(DEVICE, (distributed.get_world_size(),)), mlp()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    train(model, 12)


@script(**ON_CPU)
def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    join_group()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan), 12)


@script(**ON_CPU, stop_after_steps=12)
def pipelined():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, model = join_group(), mlp()
    part = model[2:] if rank else model[:2]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda outputs, _: 0 * outputs.sum() + 3)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
    while True:
        schedule.step(target=inputs()) if rank else schedule.step(inputs())
        optimizer.step()
        optimizer.zero_grad()


@script(**ON_CPU, stop_after_steps=8)
def one_rank_is_ahead():
    if framework := sys.modules.get("benchfleet_probe.pytorch.framework"):
        framework._LEAVING_PATIENCE_S = 1
    model = mlp()
    if join_group() == 0:
        train(model, 2)
    try:
        train(torch.nn.parallel.DistributedDataParallel(model))
    finally:
        told["cleaned_up"] = True


def with_own_all_reduce(model):
    def update(optimizer):
        def step():
            for weight in model.parameters():
                distributed.all_reduce(weight.grad)
            optimizer.step()

        return step

    train(model, 12, update=update)


@script(**ON_CPU)
def copies_by_hand():
    model = mlp()
    torch.manual_seed(join_group())
    with_own_all_reduce(model)


@script(**ON_CPU)
def divided_by_hand():
    torch.manual_seed(join_group())
    with_own_all_reduce(mlp())


def deepspeed_engine(model, config, micro_batches=1, **options):
    """`model` is a function, because a pipeline can be made only once the ranks have met."""
    os.environ["DS_ACCELERATOR"] = DEVICE
    import deepspeed

    # Compiling its optional all-reduce through shared memory would take half a minute.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    join_group()
    deepspeed.init_distributed(distributed.get_backend())
    weights = list((model := model()).parameters())
    # Trainer makes two groups like these, for its weight decay.
    groups = [{"params": [w for w in weights if (w.dim() > 1) == decays]} for decays in (True, False)]
    sizes = {"train_micro_batch_size_per_gpu": BATCH, "gradient_accumulation_steps": micro_batches}
    optimizer = torch.optim.AdamW(groups)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=sizes | config, **options)[0]


def train_with_deepspeed(engine, micro_batches, make=inputs, forward=lambda outputs: outputs):
    for _ in range(micro_batches):
        engine.backward(loss_of(forward(engine(make()))))
        engine.step()


@script(**ANYWHERE)
def zero_2():
    train_with_deepspeed(
        deepspeed_engine(
            mlp, {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}}, micro_batches=2
        ),
        24,
    )


@script(ranks=1, devices=["cpu"])
def zero_2_on_one_rank():
    zero_2()


@script(**ANYWHERE, stop_after_steps=12)
def zero_3():
    train_with_deepspeed(deepspeed_engine(mlp, {"zero_optimization": {"stage": 3}}), 10**9)


@script(**ON_CPU, stop_after_steps=12)
def deepspeed_pipeline():
    def model():
        from deepspeed.pipe import PipelineModule

        return PipelineModule(list(mlp()), 2, loss_fn=lambda outputs, _: 0 * outputs.sum() + 3)

    engine = deepspeed_engine(model, {}, micro_batches=2)
    while True:
        engine.train_batch((inputs(), inputs()) for _ in range(2))


@script(**ON_CPU)
def deepspeed_tensor_parallel():
    def model():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))

    engine = deepspeed_engine(model, {"tensor_parallel": {"autotp_size": 2}})
    train_with_deepspeed(engine, 12, lambda: ids(BATCH, 10), lambda outputs: outputs.logits)


if __name__ == "__main__":
    main()
