"""What runs a masked layer: the registry of backends, and each one's binding to its kernels."""
