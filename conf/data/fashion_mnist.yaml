_target_: sparsetrain.data.fashion_mnist
root: null # By default ~/.cache/sparsetrain/data.
download: true
url: null # A mirror of the official files. For a login: https://USER:PASSWORD@HOST/PATH.
validation: 0 # Training examples to hold out: a count or a fraction.
mean: null # Subtracted from pixels in [0, 1]. By default, that of the training images.
std: null # They are then divided by this. With mean 0 and std 1 they stay in [0, 1].
