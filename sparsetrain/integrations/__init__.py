"""Callbacks for other training frameworks. Each module here imports its own framework."""
