# @package _global_
# Han et al. 2015 (arXiv:1506.02626), section 4.1: prune once, and retrain at a tenth of the
# learning rate. This is LeNet-5, with the optimizer of Caffe's LeNet example.
defaults:
  - /exp/lottery
  - override /data: mnist
  - override /model: lenet5
  - override /schedule: linear
  - _self_

data:
  mean: 0
  std: 1

model:
  init: glorot

masks:
  exclude: []

optim:
  lr: 0.01
  weight_decay: 5.0e-4

schedule:
  warmup: 0
  # Caffe multiplies the learning rate by (1 + step / 10,000) to the power of -0.75, to end here.
  final: 0.59

train:
  steps: 10000
  batch_size: 64
  eval_every: 5000it

lottery:
  rounds: 1
  layer_rates: {conv1.weight: 0.34, conv2.weight: 0.88, fc1.weight: 0.92, fc2.weight: 0.81}
  retrain: finetune
  finetune_lr: 0.001
  controls: []
