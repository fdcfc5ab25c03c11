# Tries the Slurm path without Slurm. All jobs start at once.
plugin: submitit_local
timeout_min: 240
ranks: null
