# @package _global_
# Dettmers and Zettlemoyer 2019 (arXiv:1907.04840): their code's defaults for LeNet-300-100.
defaults:
  - override /data: mnist
  - override /schedule: step
  - _self_

data:
  validation: 0.1

model:
  init: pytorch

optim:
  lr: 0.1
  nesterov: true
  weight_decay: 5.0e-4

schedule:
  milestones: [25000it, 50000it]

train:
  epochs: 100
  batch_size: 100
  eval_every: 5ep
