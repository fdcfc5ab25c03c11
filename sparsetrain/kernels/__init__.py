"""CPU kernels whose time follows the number of kept weights. Importing them loads Numba.

Each kept weight multiplies a run of 64 activations at once. For convolutions, those lie side by
side because activations of shape (N, C, H, W) are stored as (H, W, C, N), which we call batch-last.
`layout_mode` sees to it that a model's own code never meets that layout.

Start reading at `layers`, which runs one layer. Each of these words is explained where it is made.

- A stock layout is one that PyTorch's dense kernels give: contiguous or channels-last (`layout`).
- A tensor is unsettled while it has the kernels' layout, not its stock one (`layout_tracker`).
- A tap is one position in a convolution's or a pooling's window (`geometry`).
- Tiles, lanes, runs and panels are how the activations are cut up (`tiles`).
- Blocks, bands and spans are how the weight is cut up (`rows`).
- A plan holds those cuts for one shape of input (`plans`), and fits them to the `machine`.

The package `blocks` is separate: it has the Triton kernels for GPUs.
"""
