defaults:
  - override /optim@_global_.optim: adamw

_target_: sparsetrain.models.vit
layers: 4
features: 64
heads: 4
patch: 4
width: 1.0 # Scales the features.
dropout: 0.0
weights: null
new_classifier: false
