"""What a run stores and shows: its folder, identity, metrics, wandb mirror and progress."""
