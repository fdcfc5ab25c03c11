# @package _global_
# RigL (Evci et al. 2020, arXiv:1911.11134), section 4.1: ResNet-50 on ImageNet.
# Its uniform budget leaves the first layer dense: method.budget=uniform masks.exclude=first.
defaults:
  - override /data: imagenet
  - override /model: resnet50
  - override /schedule: step
  - _self_

model:
  options: {zero_init_residual: true}

optim:
  lr: 1.6
  nesterov: true

schedule:
  warmup: 4.887% # 5 epochs.
  milestones: [29.32%, 68.42%, 87.97%] # Epochs 30, 70 and 90.

train:
  steps: 32000
  batch_size: 4096
