defaults:
  - override /optim@_global_.optim: finetune

_target_: sparsetrain.models.hf
name: ??? # A model on the Hugging Face hub, or a folder.
pretrained: true
auto_class: null # Such as AutoModelForMaskedLM. By default, the one that suits the data.
options: null # Changes to its config, such as {n_layer: 2}.
weights: null
new_classifier: false
