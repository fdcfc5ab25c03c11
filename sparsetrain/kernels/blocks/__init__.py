"""CUDA kernels, in Triton, for a linear layer whose mask keeps whole square blocks.

The weight stays an ordinary dense matrix. The kernels find its kept blocks through an index, so a
new mask needs no repacking. A block counts as kept if the mask keeps any entry of it, and the mask
is then applied entry by entry. So the results are right for every mask, and fast for aligned ones.

Start reading at `operators`. `index` describes the index, `programs` has the Triton code, `launch`
starts it, `support` says where it can run, and `costs` says where it pays. Only `programs` and
`launch` import Triton.
"""
