# @package _global_
# Frankle and Carbin 2019 (arXiv:1803.03635), figure 2: LeNet-300-100 on MNIST.
defaults:
  - /exp/lottery
  - override /data: mnist
  - override /schedule: constant
  - override /optim: adam
  - _self_

data:
  validation: 5000

model:
  init: glorot

method:
  budget: uniform

masks:
  exclude: []

optim:
  lr: 1.2e-3

train:
  steps: 50000
  batch_size: 60
  validate_every: 100it
  eval_every: 5000it
  fused: true

lottery:
  rounds: 16
  rate: 0.2
  layer_rates: {last: 0.1}
  control_rounds: [7, 15]
