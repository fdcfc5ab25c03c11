"""Each private or undocumented part of PyTorch that sparsetrain uses, as one named function.

When a new PyTorch breaks one of them, this is the only package to mend.
"""
