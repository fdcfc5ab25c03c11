# @package _global_
# Kusupati et al. 2020: STR in ResNet-50 on ImageNet, set for 90% sparsity.
defaults:
  - /exp/papers/cosine_resnet50
  - override /method: str
  - _self_

method:
  logit: -3200.0
  logit_decay: 2.251757813e-5

optim:
  weight_decay: 2.251757813e-5
