"""What works behind a Sparsifier: its set-up, its masks, its clock and its optimizers."""
