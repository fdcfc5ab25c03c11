"""Statistics of each layer's inputs, gathered block by block, and the solvers that use them."""
