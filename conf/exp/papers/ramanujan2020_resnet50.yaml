# @package _global_
# Ramanujan et al. 2020: edge-popup in an untrained ResNet-50 on ImageNet.
defaults:
  - /exp/papers/cosine_resnet50
  - override /method: edge_popup
  - _self_

method:
  sparsity: 0.7
