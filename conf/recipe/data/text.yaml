# @package _global_
train:
  epochs: 3
  batch_size: 8
  eval_batch_size: 4 # The logits of one window can take 50 MB.
