# @package _global_
# Frankle et al. 2020 (arXiv:1912.05671): tickets with rewinding in ResNet-20, by open_lth's recipe.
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
  rewind: 3.2% # Step 2,000, from which the dense network is stable.
  rounds: 9
