_target_: sparsetrain.data.tiny_shakespeare
validation: 0 # Training examples to hold out: a count or a fraction.
length: 64 # The tokens in a window.
tokenizer: null # By default a token is a character, unless the model is a pretrained one.
bos: auto # Each window starts with the tokenizer's BOS, if it adds one. Or each, once, papers.
