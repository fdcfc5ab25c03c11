"""CPU kernels whose time follows the number of kept weights. Importing them loads Numba.

Each kept weight multiplies a run of 64 activations at once. For convolutions, those lie side by
side because activations of shape (N, C, H, W) are stored as (H, W, C, N), which we call batch-last.
`flow` sees to it that a model's own code never meets that layout.
"""
