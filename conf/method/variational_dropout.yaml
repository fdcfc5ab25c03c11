defaults:
  - override /optim@_global_.optim: adam # Under SGD its variances hardly move.

_target_: sparsetrain.methods.variational_dropout
kl_weight: 1.0
start: 2.5%
end: 10%
threshold: 3.0
noise_lr: null
