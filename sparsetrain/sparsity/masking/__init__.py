"""How a mask sits on a model, and how it comes off again."""
