# @package _global_
# GraSP (Wang et al. 2020, arXiv:2002.07376): its code's recipe for VGG-19 on CIFAR-10.
defaults:
  - override /data: cifar10
  - override /model: vgg19
  - override /schedule: step
  - _self_

data:
  std: [0.2023, 0.1994, 0.2010]

optim:
  weight_decay: 5.0e-4

schedule:
  warmup: 0
