_target_: sparsetrain.models.timm
name: ??? # Such as resnet18 or resnet18.a1_in1k, a repository on the hub, or a folder.
pretrained: null # By default, if the name says which weights.
options: null # Arguments of create_model, such as {drop_path_rate: 0.1}.
weights: null
new_classifier: false
