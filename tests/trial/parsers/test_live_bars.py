"""Real Lightning draws its bars on the terminal that a job gets."""

import os
import sys

import pytest
from pytest import approx

from benchfleet.trial.launch.base import Launch
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.process import ProcessRunner
from benchfleet.trial.secrets import Secrets

SCORES = {f"train_reconstruction_error_{number}": number + 0.5 for number in range(8)}
NEXT_FIT = "The next fit"
# Both bars read a clock that each batch moves by 0.25 s, so that the machine's speed doesn't matter.
SCRIPT = f"""
import rich.console, torch, tqdm.std
from lightning.pytorch import LightningModule, Trainer, callbacks

now_s = 0.0
tqdm.std.time = rich.console.monotonic = lambda: now_s

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        global now_s
        now_s += 0.25
        self.log_dict({SCORES}, prog_bar=True)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

for bar in (callbacks.TQDMProgressBar(), callbacks.RichProgressBar()):
    print({NEXT_FIT!r})
    options = dict(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    Trainer(callbacks=bar, **options).fit(Model(), torch.utils.data.DataLoader(torch.randn(40, 8)))
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """What each of the two fits printed. The worker's own terminal is narrow."""
    folder = tmp_path_factory.mktemp("bars")
    output = JobOutput(folder / "output.log", Secrets())
    env = {**os.environ, "OMP_NUM_THREADS": "1", "COLUMNS": "40", "LINES": "10"}
    runner = ProcessRunner(Launch(str(folder), [sys.executable, "-c", SCRIPT], env, folder))
    try:
        runner.start(output.add)
        code = runner.wait(300).code
    finally:
        runner.close()
        output.close()
    text = (folder / "output.log").read_bytes().decode()
    assert code == 0, text
    return dict(zip(("tqdm", "rich"), text.split(NEXT_FIT)[1:], strict=True))


@pytest.mark.parametrize("parser", ["lightning", "auto"])
@pytest.mark.parametrize("bar", ["tqdm", "rich"])
def test_a_bar_shows_its_pace_and_all_its_scores(measure, logs, bar, parser):
    trial = measure(parser, logs[bar])
    assert (trial.throughput, trial.throughput_unit) == (approx(4, rel=0.02), "it/s")
    assert (trial.metrics, trial.findings) == (SCORES, [])
