# @package _global_
# Renda, Frankle and Carbin 2020: learning-rate rewinding, by the recipe of their released runs.
defaults:
  - /exp/papers/frankle2020_resnet50
  - _self_

lottery:
  retrain: lr_rewind
  rewind: 0
  rounds: 8
