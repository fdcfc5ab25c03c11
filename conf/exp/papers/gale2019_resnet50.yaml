# @package _global_
# Gale, Elsen and Hooker 2019: gradual magnitude pruning of ResNet-50 on ImageNet.
defaults:
  - /exp/papers/evci2020_resnet50
  - override /method: gmp
  - _self_

method:
  interval: 2000
  start: 31.25% # Step 40,000.
  end: 59.375% # Step 76,000. Their best run at 80% sparsity ends at 78.125%, step 100,000.

optim:
  lr: 0.4

schedule:
  milestones: [29.32%, 58.65%, 78.19%] # Epochs 30, 60 and 80.

train:
  steps: 128000
  batch_size: 1024
