# Tries the Slurm path without Slurm. All jobs start at once.
plugin: submitit_local
timeout_min: 240
ranks: null
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
