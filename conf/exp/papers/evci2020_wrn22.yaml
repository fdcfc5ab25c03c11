# @package _global_
# RigL (Evci et al. 2020, arXiv:1911.11134), section 4.3, as varun19299/rigl-reproducibility ran it.
# Its uniform budget leaves the first layer dense: method.budget=uniform masks.exclude=first.
defaults:
  - override /data: cifar10
  - override /model: wrn_22_2
  - override /schedule: step
  - _self_

data:
  validation: 0.1
  reflect: true
  std: [0.2023, 0.1994, 0.2010]

optim:
  nesterov: true
  decay_all: false

schedule:
  milestones: [30000it, 60000it]
  gamma: 0.2

train:
  epochs: 250
