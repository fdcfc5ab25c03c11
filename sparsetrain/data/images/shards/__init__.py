"""Images in tar files, in the layout of WebDataset."""
