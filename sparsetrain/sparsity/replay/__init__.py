"""Replaying a training step as one graph."""
