"""The image datasets, and the two ways to batch them: on the device, or streamed from files."""
