# @package _global_
# Frankle et al. 2020 (arXiv:1912.05671): tickets with rewinding in VGG-16, by open_lth's recipe.
defaults:
  - /exp/papers/frankle2020_cifar10
  - override /model: vgg16
  - _self_

masks:
  exclude: last

lottery:
  rewind: 1.6% # Step 1,000, from which the dense network is stable.
  rounds: 20
