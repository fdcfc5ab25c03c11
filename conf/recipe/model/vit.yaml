# @package _global_
# Transformers are unstable without these.
train:
  clip_norm: 1.0
schedule:
  warmup: 5%
