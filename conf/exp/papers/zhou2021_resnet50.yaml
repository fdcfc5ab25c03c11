# @package _global_
# Zhou et al. 2021: SR-STE in ResNet-50 on ImageNet.
defaults:
  - override /data: imagenet
  - override /model: resnet50
  - override /method: srste
  - _self_

masks:
  exclude: [first, last]

optim:
  weight_decay: 5.0e-5
  decay_all: true

schedule:
  warmup: 4.167% # 5 epochs.

train:
  epochs: 120
  label_smoothing: 0.0
