# All jobs in the sweep's own process. `run -m` uses this launcher. Unless it is given another
# launcher or a +sweep=, it writes only run folders, into out= or results/runs.
plugin: basic
side_by_side: auto # Runs that share a process and its device. auto: up to 4 on CUDA, else 1.
