"""Many runs from one command: the grid, its plan, and launching it through Hydra."""
