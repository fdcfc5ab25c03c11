defaults:
  - override /optim@_global_.optim: finetune

_target_: sparsetrain.models.hf
name: ??? # A model on the Hugging Face hub, or a folder.
pretrained: true
auto_class: null # Such as AutoModelForMaskedLM. By default, the one that suits the data.
options: null # Changes to its config, such as {n_layer: 2}.
dtype: auto # The checkpoint's if its weights do not train, else float32. Or bfloat16, float16.
weights: null
new_classifier: false
