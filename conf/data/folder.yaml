_target_: sparsetrain.data.folder
root: null # The folder that holds train, and val or test.
validation: 0 # Training examples to hold out: a count or a fraction.
size: null # By default the images' usual size if that is at most 96, and otherwise 224.
crop_padding: null # By default an eighth of the size.
flip: true
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
workers: null
cache: null # By default ~/.cache/sparsetrain/images.
fit_to_weights: true # Cut small images as pretrained weights expect. false scales the central square.
