"""One trial on a GPU by the host side alone, as it is copied to an SSH host: its figures, CPU and memory.

python benchmarks/gpu/host_side.py pack FOLDER 3.12 x86_64     where benchfleet is installed
python3 benchmarks/gpu/host_side.py run FOLDER                 on the GPU's machine, which needs only PyTorch
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

WINDOW_S = 40
TRAINING = f"""
import json, time, torch, torchvision
model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
images = torch.randn(256, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
labels = torch.randint(1000, (256,), device="cuda")
def train(steps):
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
train(10)
print(json.dumps(dict(phase="train", throughput_unit="images/s")))
end_s = time.monotonic() + {WINDOW_S + 8}
while time.monotonic() < end_s:
    train(50)
    print(json.dumps(dict(samples=50 * 256)))
"""


def pack(folder, python, machine):
    from datetime import UTC, datetime

    from benchfleet.backends.bundle import bundle
    from benchfleet.campaign.specs import spec_of
    from benchfleet.settings import Settings
    from benchfleet.suite.campaign import TrialConfig
    from benchfleet.suite.fleet import Fleet

    settings, now = Settings.from_env(), datetime.now(UTC)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(bundle(settings.home, python, machine), folder / "host-side.tar.gz")
    job = {"name": "resnet50", "command": ["{python}", "-c", TRAINING], "gpus": 1}
    trial = TrialConfig(suite="host-side", job=job).trial(Path("/suite.yaml"), Fleet(), "", now, "manual")
    (folder / "spec.json").write_text(spec_of(trial, settings, now).as_json())


def run(folder, home):
    with tarfile.open(folder / "host-side.tar.gz") as archive:
        archive.extractall(home / "host-side", filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-q", home / "host-side"], check=True)
    sys.path.insert(0, str(home / "host-side"))
    import psutil

    command = [sys.executable, home / "host-side", "run", folder / "spec.json"]
    env = os.environ | {"BENCHFLEET_HOME": str(home)}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as trial:
        assert any('"train"' in line or print(line, end="") for line in trial.stderr), "the job never trained"
        time.sleep(3)
        ours = (p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[-2:-1] == ["keep"])
        supervisor, sampler = sorted(ours, key=lambda process: -len(process.children(recursive=True)))
        before_s = {process: cpu_s(process) for process in (sampler, supervisor)}
        threads_s = thread_cpu_s(sampler)
        time.sleep(WINDOW_S)
        busiest_s = max(used_s - threads_s.get(thread, 0) for thread, used_s in thread_cpu_s(sampler).items())
        print(f"the sampler's thread: {100 * busiest_s / WINDOW_S:.2f}% of a core")
        for name, process in (("its whole process", sampler), ("supervisor", supervisor)):
            cpu_pct = 100 * (cpu_s(process) - before_s[process]) / WINDOW_S
            print(f"{name}: {cpu_pct:.3f}% of a core, {process.memory_info().rss / 2**20:.0f} MiB")
        written = Path(trial.communicate()[0].strip())
    measured = json.loads((written / "measurement.json").read_text())
    shown = ("gpu_name", "status", "duration_s", "throughput", "gpu_energy_j", "gpu_power_mean_w", "findings")
    print({name: measured[name] for name in shown}, sorted(measured["files"]))


def thread_cpu_s(process):
    return {thread.id: thread.user_time + thread.system_time for thread in process.threads()}


def cpu_s(process):
    """From Linux's CPU clock of the process: the usual times count in hundredths of a second."""
    return time.clock_gettime(~process.pid << 3 | 2)


if __name__ == "__main__":
    if sys.argv[1] == "pack":
        pack(Path(sys.argv[2]), *sys.argv[3:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(sys.argv[2]), Path(scratch))
