"""Zero-shot accuracy on the tasks of lm-eval."""
