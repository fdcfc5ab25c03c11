# model=NAME selects any torchvision classifier that has no file here.
_target_: sparsetrain.models.torchvision
name: ???
options: null # Arguments for its constructor, such as {zero_init_residual: true}.
weights: null
new_classifier: false
