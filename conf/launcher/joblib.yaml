# Workers on this machine, each with its own GPUs or its share of the cores.
# The plugin's other keys work too, and so does Hydra's spelling, such as hydra.launcher.n_jobs=2.
plugin: joblib
# By default one for each CUDA or Intel GPU, one on any other accelerator, or else one per core.
n_jobs: null
ranks: 1 # Processes in each job, each with its own GPU.
# These rules for side_by_side hold under every launcher.
# - Jobs are first spread over all GPUs, or over n_jobs workers, and only then share a process.
# - Jobs that share must agree on device, threads, and train.precision, tf32, deterministic and
#   compile. A job that starts or learns from another job of the sweep runs alone, as does that one.
# - Under train.compile, they must also agree on all of model, data, task and train. They never
#   share if the method keeps pruned values or the batches vary in shape. The modes reduce-overhead
#   and max-autotune need train.replay=true.
# - auto starts as many runs as fit in 80% of the GPU's free memory, by an estimate. A job runs
#   alone if it streams its data, has over 2 GiB of activations or 512 MiB of weights, or runs your
#   own code, or if n_jobs already puts several workers on a GPU.
# - Each run has its own state of the global generators of PyTorch, NumPy and Python, and builds its
#   own copy of a PyTorch dataset of yours.
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
