# @package _global_
# What kusupati2020_resnet50, peste2021_resnet50 and ramanujan2020_resnet50 have in common.
defaults:
  - override /data: imagenet
  - override /model: resnet50
  - _self_

optim:
  lr: 0.256
  momentum: 0.875
  weight_decay: 3.0518e-5
  decay_all: true

schedule:
  warmup: 5%

train:
  epochs: 100
