# The machine that runs Airflow's default queue is the host `local`. It needs no entry, and allows no change
# to its settings unless it has one. The manual's "Every key" lists the keys.
hosts: {}
#  lab-1: {ssh: {target: bench@lab-1}}
#  gpu-1:
#    labels: [h100]
#    allow: [drop_caches, reset_swap, cpu_governor, gpu_persistence]
#    price_usd_per_hour: 2.5
