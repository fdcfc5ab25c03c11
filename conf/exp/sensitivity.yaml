# @package _global_
# What pruning each layer by itself does to a trained network.
defaults: [curve, _self_]

scan:
  sparsities: [0.5, 0.75, 0.9]
  by_layer: true
