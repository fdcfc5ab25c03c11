# @package _global_
# Lottery tickets in a small language model of characters, on the embedded Tiny Shakespeare.
defaults:
  - lottery
  - override /data: tiny_shakespeare
  - override /model: gpt
  - _self_

optim:
  lr: 0.01

train:
  steps: 500
  batch_size: 16
  eval_every: 100%

lottery:
  rounds: 5
  rate: 0.5
  rewind: 10%
