# @package _global_
# RigL on blocks of 128 × 128 in a GPT of characters, on the embedded Tiny Shakespeare. Its layers
# and batches are large enough for train.backend=auto to take the block kernels on a GPU.
# For a CPU, add:
#   model.features=64 model.heads=2 method.pattern=block16x16 data.length=32 train.batch_size=16
#   train.precision=fp32 optim.lr=0.01
defaults:
  - override /data: tiny_shakespeare
  - override /model: gpt
  - override /method: rigl
  - _self_

data:
  length: 256

model:
  layers: 4
  features: 2048
  heads: 16

method:
  sparsity: 0.8
  budget: uniform
  pattern: block128x128
  interval: 50

optim:
  lr: 0.0006

train:
  steps: 600
  batch_size: 64
  drop_last: true # An epoch's short last batch would run eagerly.
  precision: bf16
  eval_every: 25%
