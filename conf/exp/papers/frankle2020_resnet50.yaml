# @package _global_
# Frankle et al. 2020 (arXiv:1912.05671): tickets with rewinding, on open_lth's ImageNet recipe.
defaults:
  - /exp/lottery_imagenet
  - _self_

data:
  min_area: 0.1
  max_aspect: 1.25

optim:
  lr: 0.4
  decay_all: true

train:
  batch_size: 1024
  label_smoothing: 0.0
