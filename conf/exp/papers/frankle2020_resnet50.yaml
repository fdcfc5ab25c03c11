# @package _global_
# Tickets with rewinding in ResNet-50 (Frankle et al. 2020, arXiv:1912.05671), by the recipe of the
# runs that Renda, Frankle and Carbin released in lottery-ticket/rewinding-iclr20-public.
defaults:
  - /exp/lottery_imagenet
  - _self_

data:
  min_area: 0.08
  max_aspect: 1.3333

model:
  options: {zero_init_residual: true}

optim:
  lr: 0.4
  nesterov: true
  decay_all: false

train:
  batch_size: 1024
  label_smoothing: 0.0

lottery:
  rewind: 10% # Epoch 9.
