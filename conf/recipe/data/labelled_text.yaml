# @package _global_
train:
  epochs: 3
  batch_size: 32
  eval_batch_size: 64
