_target_: sparsetrain.data.cifar100
root: null # By default ~/.cache/sparsetrain/data.
download: true
url: null # A mirror of the official files. For a login: https://USER:PASSWORD@HOST/PATH.
validation: 0 # Training examples to hold out: a count or a fraction.
crop_padding: 4
reflect: false # Pad with a mirror image instead of black.
flip: true
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
