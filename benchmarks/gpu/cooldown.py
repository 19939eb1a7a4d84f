"""CooldownSensor against a fixed 60 s: five trials of the same work after each kind of rest, alternating."""

from statistics import fmean, stdev

from trials import fresh_worker, run_trial

# The sensor has its defaults, but gives up sooner: a rest that long has missed its goal anyway.
RESTS = {"sensor": {"max_s": 30}, "fixed": {"fixed_s": 60}}
PRODUCTS = 5000

with fresh_worker() as worker:
    run_trial(worker, "--products", PRODUCTS)  # So that every counted trial follows a hot GPU.
    trials = {name: [] for name in RESTS}
    for _ in range(5):
        for name, rest in RESTS.items():
            trials[name].append(trial := run_trial(worker, "--products", PRODUCTS, cooldown=rest))
            load = trial.epochs[0]
            print(
                f"{name}: rested {trial.cooldown_s:.1f} s, started at {trial.gpus[0].start_temp_c} °C, "
                f"reached {trial.gpu_temp_max_c} °C; the load took {load.gpu_energy_j:.0f} J in "
                f"{load.duration_s:.2f} s, the job {trial.gpu_energy_j:.0f} J in {trial.duration_s:.2f} s",
                *(f"[{finding.code}]" for finding in trial.findings),
                flush=True,
            )
    for name, done in trials.items():
        spreads_pct = [
            100 * stdev(energies_j) / fmean(energies_j)
            for energies_j in ([t.epochs[0].gpu_energy_j for t in done], [t.gpu_energy_j for t in done])
        ]
        print(
            f"{done[0].gpu_name}, {name}: longest rest {max(t.cooldown_s for t in done):.1f} s; "
            f"mean load {fmean(t.epochs[0].gpu_energy_j for t in done):.0f} J; energy's standard "
            f"deviation {spreads_pct[0]:.2f}% (the load), {spreads_pct[1]:.2f}% (the whole job)"
        )
