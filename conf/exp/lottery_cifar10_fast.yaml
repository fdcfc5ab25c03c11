# @package _global_
# Twenty rounds of the lottery on the short CIFAR-10 recipe.
defaults:
  - lottery
  - cifar10_fast
  - _self_

lottery:
  rounds: 20
  rate: 0.2
  rewind: 1ep
  controls: []
