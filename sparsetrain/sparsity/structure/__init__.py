"""The graph of coupled slices: which entries of which tensors must be removed together."""
