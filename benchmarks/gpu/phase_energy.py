"""A phase's GPU energy at the default rates, against the padded counter reference of the same load."""

import json

from trials import fresh_worker, run_trial

with fresh_worker() as worker:
    reference_file = worker.settings.home / "reference.json"
    for windows_s in ([1] * 5, [1] * 5, [3, 3, 3, 3, 10]):
        trial = run_trial(worker, "--reference", str(reference_file), "--seconds", *windows_s)
        references_j = json.loads(reference_file.read_text())
        for seconds, epoch, reference_j in zip(windows_s, trial.epochs, references_j, strict=True):
            error_pct = 100 * (epoch.gpu_energy_j / reference_j - 1)
            print(f"{trial.gpu_name}, {seconds} s: {epoch.gpu_energy_j:.0f} J, {error_pct:+.2f}%", flush=True)
