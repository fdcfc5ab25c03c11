# @package _global_
# Frankle et al. 2020 (arXiv:1912.05671): tickets with rewinding, on open_lth's CIFAR-10 recipe.
defaults:
  - /exp/lottery_cifar10
  - _self_

data:
  mean: [0.485, 0.456, 0.406] # open_lth uses ImageNet's statistics.
  std: [0.229, 0.224, 0.225]

model:
  init: open_lth

schedule:
  warmup: 0

lottery:
  counting: open_lth
