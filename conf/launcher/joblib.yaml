# Workers on this machine, each with its own GPUs or its share of the cores.
plugin: joblib
n_jobs: null # By default one for each GPU or, without GPUs, for each core.
ranks: 1 # Processes in each job, each with its own GPU.
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
