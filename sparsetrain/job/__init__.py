"""Setting a run up from its config, and rebuilding a finished stage from its folder."""
