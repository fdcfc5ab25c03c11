"""Reading a user's own PyTorch datasets, for `torch_datasets.from_torch`."""
