"""The science of a run: its stages, and the experiments that are made of them."""
