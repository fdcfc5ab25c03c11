# @package _global_
# SNIP (Lee et al. 2019, arXiv:1810.02340), section 5: LeNet-300-100 on MNIST.
defaults:
  - override /data: mnist
  - override /schedule: step
  - override /optim: sgd # Its learning rate below suits no other.
  - override /method: snip
  - _self_

data:
  validation: 0.1

model:
  init: glorot

optim:
  lr: 0.1
  weight_decay: 5.0e-4

schedule:
  milestones: [25000it, 50000it]

train:
  epochs: 100 # The paper gives no length. Dettmers and Zettlemoyer use this with the same recipe.
  batch_size: 100
  eval_every: 5ep
