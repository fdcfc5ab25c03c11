"""Text: windows of tokens for language models, and sentences with labels."""
