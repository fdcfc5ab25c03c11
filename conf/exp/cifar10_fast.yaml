# @package _global_
# CIFAR-10 in twelve epochs, with a wide and shallow network.
defaults:
  - override /data: cifar10
  - override /model: shallow_net
  - override /schedule: linear
  - _self_

data:
  crop_padding: 2
  reflect: true

train:
  epochs: 12
  batch_size: 250 # It divides the 50,000 images, so every step has the same shape.
  label_smoothing: 0.2

optim:
  lr: 0.75
  momentum: 0.85
  nesterov: true
  weight_decay: 6.5e-4
  decay_all: false
  layer_lr: {bn*.weight: 0.0, bn*.bias: 48.0} # BatchNorm's scales stay 1, and its biases learn fast.

schedule:
  warmup: 20%
