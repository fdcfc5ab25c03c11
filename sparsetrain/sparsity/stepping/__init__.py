"""Taking part in an optimizer's step, and looking after its state."""
