_target_: sparsetrain.data.shards
root: null # The folder that holds the tar files, or a pattern for them.
train: null # Files, folders or patterns, if their names do not say which split they are.
test: null
labels: null # A file of class names, if it is not beside the shards.
classes: null # The number of classes, if these shards lack some.
image_key: null # Such as jpg, if a sample has several images.
label_key: null # An ending, or a field of the .json. By default cls, then label, then txt.
skip_unlabelled: false # Leave out samples that have no label, or the label -1.
validation: 0 # Training examples to hold out: a count or a fraction.
size: 224
min_area: 0.08 # The smallest share of an image that a training crop covers.
max_aspect: 1.3333333333333333
flip: true
workers: null # By default this rank's share of the cores, up to 16.
cache: null # For the index. By default ~/.cache/sparsetrain/images.
