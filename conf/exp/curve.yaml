# @package _global_
# A trained network's measures against sparsity, pruned in one shot for each point.
defaults:
  - override /method: magnitude

method:
  sparsity: null # It follows from scan.sparsities.

train:
  epochs: 0 # With more, the dense network is trained first.

scan:
  sparsities: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
  by_layer: false # true prunes one layer at a time, and leaves the others dense.
