# @package _global_
# Peste et al. 2021: AC/DC in ResNet-50 on ImageNet.
defaults:
  - /exp/papers/cosine_resnet50
  - override /method: acdc
  - _self_

train:
  label_smoothing: 0.0
