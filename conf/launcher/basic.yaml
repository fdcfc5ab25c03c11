# All jobs in the sweep's own process.
plugin: basic
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
