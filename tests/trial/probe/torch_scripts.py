"""PyTorch scripts that know nothing of the probe. `forking.py` says how they are run."""

import copy
import itertools
import pickle
import subprocess
import sys
import threading
import time
from multiprocessing import get_context

import torch
import torch._dynamo
from forking import DEVICE, main, script, told
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

BATCH, WIDTH = 8, 16
torch.manual_seed(0)
torch.use_deterministic_algorithms(True, warn_only=True)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 4)).to(DEVICE)


def inputs(*shape):
    return torch.randn(shape or (BATCH, WIDTH), device=DEVICE)


def ids(*shape):
    return torch.randint(1, 50, shape, device=DEVICE)


def rows(count=10_000):
    return TensorDataset(torch.randn(count, WIDTH))


def endlessly(make=inputs):
    return ([make()] for _ in itertools.count())


def loss_of(outputs):
    told["losses"].append((loss := outputs.float().square().mean()).detach())
    return loss


def train(model, steps=None, batches=None, forward=None, each_step=lambda _: None, update=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    update = update(optimizer) if update else optimizer.step
    for told["steps"], batch in enumerate(itertools.islice(batches or endlessly(), steps), 1):
        loss_of((model if forward is None else forward)(batch[0].to(DEVICE))).backward()
        update()
        optimizer.zero_grad()
        each_step(told["steps"])


def compiled(function, **options):
    told.update(compilations=0, compiled_calls=0)

    def backend(graph, _):
        def run(*arguments):
            told["compiled_calls"] += 1
            return graph(*arguments)

        told["compilations"] += 1
        time.sleep(0.3)
        return run

    return torch.compile(function, backend=backend, **options)


class Net(nn.Module):
    """A class of the script's own, which some picklers save with its methods."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, batch):
        return self.layers(batch)


# What the probe must not harm.


@script()
def plain():
    train(mlp(), 30, each_step=lambda step: time.sleep(0.25 if step < 5 else 0.01))


@script()
def several_epochs():
    loader = DataLoader(rows(20 * BATCH), BATCH, shuffle=True, num_workers=2, pin_memory=DEVICE == "cuda")
    train(mlp(), batches=(batch for _ in range(4) for batch in loader))


@script()
def forks():
    def fork(step):
        if step % 4 == 0:
            (child := get_context("fork").Process(target=sys.exit, args=[3])).start()
            child.join()
            assert child.exitcode == 3

    train(mlp(), 12, each_step=fork)


@script()
def many_steps():
    train(mlp(), 300)


@script()
def fails():
    train(mlp(), 6)
    told["exit_code"] = 5
    sys.exit(5)


@script()
def pickles():
    import cloudpickle

    train(model := Net(), 6)
    told["names_probe"] = b"benchfleet" in pickle.dumps(
        (model, torch.save, torch.compile, torch.autograd.grad)
    )
    load = "import pickle, sys, torch; pickle.load(sys.stdin.buffer)(torch.ones(2, 16))"
    saved = cloudpickle.dumps(copy.deepcopy(model).cpu())
    subprocess.run([sys.executable, "-E", "-c", load], input=saved, check=True)


@script()
def traces():
    train(model := Net(), 6)
    told["losses"].append(len(torch.fx.symbolic_trace(model).graph.nodes))
    example = inputs()
    for traced in (torch.jit.trace(model, example), torch.export.export(model, (example,)).module()):
        loss_of(traced(example))
    train(model, 3)


@script()
def scripts_a_gradient():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Linear(WIDTH, 1, bias=False)

        def forward(self, positions):
            energy = self.energy(positions).tanh().sum()
            forces = torch.autograd.grad([energy], [positions], create_graph=True)[0]
            assert forces is not None
            return forces

    train(torch.jit.script(Forces().to(DEVICE)), 8, endlessly(lambda: inputs().requires_grad_()))


@script()
def compiles_twice_and_builds_more_modules():
    def build(step):
        nn.Sequential(nn.ReLU())
        told["losses"].append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    model = torch.compile(mlp(), backend="eager")
    squash = torch.compile(torch.compile(lambda outputs: outputs.tanh(), backend="eager"), backend="eager")
    train(model, 8, forward=lambda batch: squash(model(batch)), each_step=build)


@script()
def profiles():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=3)) as profile:
        train(mlp(), 12, each_step=lambda _: profile.step())


@script()
def counts_its_own_flops():
    from torch.utils.flop_counter import FlopCounterMode

    def forward(batch):
        with FlopCounterMode(display=False) as counter:
            outputs = model(batch)
        told["losses"].append(counter.get_total_flops())
        return outputs

    train(model := mlp(), 8, forward=forward)


# Stopping.


@script(stop_after_steps=6)
def endless():
    try:
        train(mlp(), batches=DataLoader(rows(), BATCH, num_workers=1))
    finally:
        told["cleaned_up"] = True


@script(stop_within_pct=50)
def until_precise():
    train(mlp(), each_step=lambda _: time.sleep(0.07))


@script(stop_after_steps=5)
def catches_everything():
    for _ in range(5):
        try:
            train(mlp())
        except BaseException:
            continue
    sys.exit(7)


@script(stop_after_steps=5)
def cleans_up_slowly():
    sys.modules["benchfleet_probe.recorder"]._IDLE_S = 1
    threading.Thread(target=threading.Event().wait).start()
    try:
        train(model := mlp())
    finally:
        time.sleep(2.5)
        train(model, 5)
        told["cleaned_up"] = True


@script(stop_after_steps=5)
def profiles_later():
    def profile_once(step):
        if step == 6:
            with torch.profiler.profile() as profile:
                inputs().sum()
            told["events"] = len(profile.events())

    train(mlp(), each_step=profile_once)


@script(stop_after_steps=10)
def optimiser_in_backward():
    model = mlp()
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    try:
        while True:
            loss_of(model(inputs())).backward()
    finally:
        told["cleaned_up"] = True


# Kinds of step.


def by_hand(update, steps=12, passes=1):
    model = mlp()
    for _ in range(steps):
        for _ in range(passes):
            (loss_of(model(inputs())) / passes).backward()
        for weight in model.parameters():
            update(weight)


@script()
def by_hand_with_accumulation():
    def update(weight):
        with torch.no_grad():
            weight -= 0.01 * weight.grad
        weight.grad.zero_()

    by_hand(update, passes=3)


@script()
def by_hand_through_data():
    def update(weight):
        weight.data.add_(weight.grad.data, alpha=-0.01)
        weight.grad.data.zero_()

    by_hand(update)


@script(stop_after_steps=12)
def by_hand_and_stopped():
    def update(weight):
        weight.data.add_(weight.grad, alpha=-0.01)
        weight.grad = None

    by_hand(update, steps=10**9)


@script()
def adversarial():
    maker, judge = nn.Linear(4, WIDTH).to(DEVICE), mlp()
    of_maker, of_judge = (torch.optim.SGD(model.parameters(), lr=0.01) for model in (maker, judge))
    for _ in range(12):
        loss_of(judge(inputs())).backward()
        fake = maker(inputs(BATCH, 4))
        loss_of(judge(fake.detach())).backward()
        of_judge.step()
        loss_of(judge(fake)).backward()
        of_maker.step()


@script()
def optimiser_for_each_group():
    def update(_):
        optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()]
        return lambda: [optimizer.step() for optimizer in optimizers]

    train(model := mlp(), 12, update=update)


@script()
def optimiser_within_optimiser():
    class Clipping(torch.optim.SGD):
        def step(self):
            super().step()

    model = mlp()
    train(model, 12, update=lambda _: Clipping(model.parameters(), lr=0.01).step)


@script()
def goes_over_its_batch_again():
    model, batch = mlp(), inputs()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model(batch))).backward()
        return loss

    for _ in range(12):
        optimizer.step(closure)


@script()
def overwrites_its_loss():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(300):
        (loss := model(inputs()).square().mean() * 128).backward()
        optimizer.step()
        told["losses"].append(loss.item())
        loss *= BATCH


@script()
def overflows():
    model, scaler = mlp(), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(12):
        scaler.scale(
            loss_of(model(inputs())) + (torch.inf * model[0].bias.sum() if number == 6 else 0)
        ).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def graphed(steps, updates_in_graph=True):
    model, batch = mlp(), inputs()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (loss := model(batch).square().mean()).backward()
        if updates_in_graph:
            optimizer.step()
    for _ in range(steps - 3):
        batch.copy_(inputs())
        graph.replay()
        if not updates_in_graph:
            optimizer.step()
        told["losses"].append(loss.detach().clone())


@script(devices=["cuda"])
def cuda_graph():
    graphed(12)


@script(devices=["cuda"])
def cuda_graph_without_update():
    graphed(12, updates_in_graph=False)


@script(devices=["cuda"], stop_after_steps=12)
def cuda_graph_and_stopped():
    graphed(10**9)


@script(devices=["cuda"])
def graphed_callable():
    train(torch.cuda.make_graphed_callables(mlp(), (inputs(),)), 12)


@script(devices=["cuda"])
def compiled_to_graphs():
    def forward(batch):
        return fast(batch).clone()

    fast = torch.compile(model := Net(), mode="reduce-overhead")
    train(model, 12, forward=forward)


@script(devices=["cuda"])
def runs_ahead():
    """The GPU takes far longer than its host, which never waits for it."""
    model, batch, ends = (
        nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))).cuda(),
        inputs(4096, 4096),
        [],
    )

    def note(_):
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()

    train(model, 40, itertools.repeat([batch]), each_step=note)
    torch.cuda.synchronize()
    told["step_s"] = sorted(a.elapsed_time(b) / 1000 for a, b in itertools.pairwise(ends[3:]))[18]


# Rates.


@script()
def slow_loader():
    def slowly(items):
        time.sleep(0.03)
        return torch.utils.data.default_collate(items)

    train(mlp(), 10, DataLoader(rows(), BATCH, collate_fn=slowly))


def pausing(pause):
    def each_step(step):
        time.sleep(0.01)
        if step % 6 == 5:
            pause(model)
            time.sleep(0.3)

    train(model := mlp(), 20, DataLoader(rows(), BATCH), each_step=each_step)


@script()
def evaluates():
    def evaluate(model):
        with torch.no_grad():
            model.eval()(inputs(100, WIDTH))
        model.train()

    pausing(evaluate)


@script()
def evaluates_in_training_mode():
    def evaluate(model):
        with torch.no_grad():
            for (batch,) in DataLoader(rows(300), 100):
                model(batch.to(DEVICE))

    pausing(evaluate)


@script()
def evaluates_with_gradients():
    def evaluate(model):
        model.eval()(inputs(100, WIDTH))
        model.train()

    pausing(evaluate)


@script()
def evaluates_a_copy():
    def evaluate(model):
        with torch.no_grad():
            copy.deepcopy(model).eval()(inputs(100, WIDTH))

    pausing(evaluate)


@script()
def pickles_its_weights():
    pausing(lambda model: pickle.dumps(model.state_dict()))


@script()
def saves():
    pausing(lambda model: torch.save(model.state_dict(), "saved.pt"))


def with_rollouts(in_training_mode):
    """Generating feeds the next four updates, and takes two thirds of the time."""
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    for turn in range(10):
        if turn == 2:
            began_s = time.monotonic()
        with torch.inference_mode():
            text = ids(32, 1)
            model.train(in_training_mode)
            for _ in range(4):
                time.sleep(0.04)
                text = torch.cat([text, model(text)[:, -1].argmax(-1, keepdim=True)], 1)
        model.train()
        for (part,) in DataLoader(TensorDataset(text.clone()), BATCH):
            time.sleep(0.02)
            loss_of(model(part)).backward()
            optimizer.step()
            optimizer.zero_grad()
    told["samples_per_s"] = 8 * 32 / (time.monotonic() - began_s)


@script()
def rollouts():
    with_rollouts(in_training_mode=True)


@script()
def rollouts_in_evaluation_mode():
    with_rollouts(in_training_mode=False)


@script()
def linear_probe():
    train(backbone := nn.Linear(WIDTH, WIDTH).to(DEVICE), 5)

    def forward(batch):
        with torch.no_grad():
            features = backbone.eval()(batch)
        return head(features)

    train(head := nn.Linear(WIDTH, 4).to(DEVICE), 20, forward=forward, each_step=lambda _: time.sleep(0.02))


@script()
def unfreezes():
    (model := mlp())[0].requires_grad_(False)
    train(model, 200, each_step=lambda step: model.requires_grad_(True) if step == 10 else None)


@script()
def forks_to_train():
    train(mlp(), 6)
    (child := get_context("fork").Process(target=torch.optim.SGD([torch.ones(1)]).step)).start()
    child.join()


@script()
def recompiles():
    batches = ([inputs(BATCH + step // 8, WIDTH)] for step in range(32))
    train(
        model := mlp(),
        batches=batches,
        forward=compiled(model, dynamic=False),
        each_step=lambda _: time.sleep(0.01),
    )


@script()
def two_models():
    train(nn.Linear(WIDTH, 2).to(DEVICE), 5, endlessly(lambda: inputs(2, WIDTH)))
    train(mlp(), 12, each_step=lambda _: time.sleep(0.05))


@script()
def leaks():
    kept = []

    def keep(_):
        kept.append(torch.ones(2**20, device=DEVICE))
        time.sleep(0.03)

    train(mlp(), 30, each_step=keep)


# Batches and FLOPs.


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, 8), layer

    def forward(self, text):
        return self.layer(self.embedding(text))[0]


@script()
def time_first():
    train(Recurrent(nn.LSTM(8, 16, 2)).to(DEVICE), 8, endlessly(lambda: ids(35, 20)))


@script()
def time_first_in_parts():
    parts = Recurrent(nn.LSTM(8, 16)).to(DEVICE)
    train(parts, 8, endlessly(lambda: ids(35, 20)), lambda text: parts.layer(parts.embedding(text))[0])


@script()
def positions_first():
    def forward(text):
        return parts[0](torch.arange(35, device=DEVICE)) + parts[1](text)

    parts = nn.ModuleList([nn.Embedding(50, 8), nn.Embedding(50, 8)]).to(DEVICE)
    train(parts, 8, endlessly(lambda: ids(20, 35)), forward)


@script()
def two_looks_at_a_batch():
    train(model := mlp(), 8, forward=lambda batch: model(batch) + model(batch))


@script()
def padding_on_the_left():
    padded = torch.arange(10, device=DEVICE) >= torch.tensor([[0], [4], [6], [0]], device=DEVICE)
    train(nn.Embedding(50, 8).to(DEVICE), 8, endlessly(lambda: ids(4, 10) * padded))


@script()
def batch_first():
    train(Recurrent(nn.GRU(8, 16, batch_first=True)).to(DEVICE), 8, endlessly(lambda: ids(35, 20)))


@script()
def recurrent_cell():
    def forward(batch):
        state = None
        for _ in range(5):
            state = cell(batch, state)
        return state

    train(cell := nn.GRUCell(WIDTH, 4).to(DEVICE), 8, forward=forward)


@script()
def graphs_in_short_epochs():
    """An epoch has 16 and then 5 graphs, each with its own number of nodes, and is evaluated on the same."""

    def batches():
        for _ in range(20):
            yield from loader
            with torch.no_grad():
                for (nodes,) in loader:
                    model.eval()(nodes.to(DEVICE))
            model.train()

    graphs = [torch.randn(20 + 7 * n, WIDTH) for n in range(21)]
    loader = DataLoader(graphs, 16, shuffle=True, collate_fn=lambda items: [torch.cat(items)])
    train(model := mlp(), batches=batches())


@script()
def padding_without_a_mask():
    padded = torch.arange(10, device=DEVICE) < torch.tensor([[10], [6], [4], [10]], device=DEVICE)
    train(nn.Embedding(50, 8).to(DEVICE), 8, endlessly(lambda: ids(4, 10) * padded))


@script()
def multi_scale():
    sides = itertools.cycle((16, 48, 32, 24))
    batches = endlessly(lambda: inputs(4, 3, *[next(sides)] * 2))
    train(nn.Conv2d(3, 8, 3, padding=1, bias=False).to(DEVICE), 120, batches)


@script()
def many_lengths():
    lengths = [10 + 37 * step % 101 for step in range(202)]
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True).to(DEVICE)
    train(layer, batches=([inputs(2, length, WIDTH).requires_grad_()] for length in lengths))


@script()
def recomputes():
    model = mlp()
    train(model, 6, forward=lambda batch: checkpoint(model, batch, use_reentrant=False))


@script()
def depthwise():
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Conv2d(6, 6, 3, padding=1, groups=6)).to(DEVICE)
    train(model, 6, endlessly(lambda: inputs(2, 3, 5, 5)))


@script()
def custom_kernel():
    @torch.library.custom_op("mine::fused", mutates_args=())
    def fused(batch: torch.Tensor) -> torch.Tensor:
        return batch @ torch.eye(WIDTH, device=DEVICE)

    model = mlp()
    train(model, 6, forward=lambda batch: model(fused(batch)))


@script()
def without_modules():
    weights = nn.ParameterList([torch.ones(WIDTH, 4)]).to(DEVICE)
    train(weights, 6, forward=lambda batch: batch @ weights[0])


@script()
def hostile_batch():
    class Batch(dict):
        def items(self):
            raise RuntimeError("Not for looking into.")

    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["inputs"])

    model = Model(WIDTH, 4).to(DEVICE)
    train(model, 6, forward=lambda batch: model(Batch(inputs=batch)))


# Compiling.


@script()
def compiled_model():
    train(model := Net(), 10, forward=compiled(model, fullgraph=True))


@script(stop_after_steps=6)
def compiled_and_stopped():
    train(model := mlp(), forward=compiled(model))


@script(stop_after_steps=6)
def compiled_function():
    train(model := mlp(), forward=compiled(lambda batch: model(batch).relu()))


@script(stop_after_steps=6)
def compiled_optimiser():
    train(mlp(), update=lambda optimizer: torch.compile(optimizer.step, backend="eager"))


@script(stop_after_steps=6)
def compiled_step():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    while True:
        step(inputs())


# Inference.


@script("inference")
def infers():
    encoder, model = nn.Linear(WIDTH, WIDTH).to(DEVICE), mlp().eval()
    with torch.inference_mode():
        for (batch,) in DataLoader(rows(12 * BATCH), BATCH):
            loss_of(model(encoder(batch.to(DEVICE))))


@script("inference")
def trains_and_evaluates():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(12):
        loss_of(model.train()(inputs())).backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(inputs())


@script("inference")
def infers_with_an_ensemble():
    models = [mlp().eval() for _ in range(3)]
    with torch.no_grad():
        for _ in range(12):
            batch = inputs()
            loss_of(sum(model(batch) for model in models))


@script("inference")
def decodes_by_itself():
    model, text = nn.Embedding(50, 50).to(DEVICE).eval(), ids(3, 10)
    with torch.no_grad():
        for _ in range(12):
            text = torch.cat([text, model(text)[:, -1:].argmax(-1)], 1)


@script("inference", stop_after_steps=12)
def infers_compiled():
    model = compiled(mlp().eval())
    with torch.no_grad():
        while True:
            model(inputs())


@script("inference", devices=["cuda"], stop_after_steps=12)
def infers_from_a_graph():
    model, batch = mlp().eval(), inputs()
    with torch.inference_mode():
        model(batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(batch)
    while True:
        graph.replay()


@script("inference")
def infers_in_threads():
    def serve():
        with torch.no_grad():
            for _ in range(20):
                model(batch)
                time.sleep(0.005)

    model, batch = mlp().eval(), inputs()
    for thread in (threads := [threading.Thread(target=serve) for _ in range(2)]):
        thread.start()
    for thread in threads:
        thread.join()


@script()
def only_infers():
    infers()


if __name__ == "__main__":
    main()
