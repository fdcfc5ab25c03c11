# One Slurm job array. Any other key of Hydra's submitit launcher works too, such as qos or setup.
plugin: submitit_slurm
partition: null
account: null
gpus_per_node: 1 # For each job. null asks for none.
cpus_per_task: 8
mem_gb: null
timeout_min: 240
signal_delay_s: 120 # How long before that a job saves a checkpoint and is requeued.
max_num_timeout: 100 # The most requeues at the time limit.
array_parallelism: 256 # The most jobs that run at once.
ranks: null # Processes in each job. By default one for each GPU.
# A number puts that many jobs into each element of the array. auto does so only if there are more
# jobs than array_parallelism. joblib.yaml has the other rules.
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
