_target_: sparsetrain.data.cifar10
root: null # By default ~/.cache/sparsetrain/data.
download: true
url: null # A mirror of the official files. For a login: https://USER:PASSWORD@HOST/PATH.
validation: 0 # Training examples to hold out: a count or a fraction.
crop_padding: 4
reflect: false # Pad with a mirror image instead of black.
flip: true
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
