"""Finding a model's tensors by name, and choosing those that a method masks."""
