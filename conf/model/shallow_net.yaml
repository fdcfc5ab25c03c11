_target_: sparsetrain.models.shallow_net
width: 1.0
weights: null
new_classifier: false
