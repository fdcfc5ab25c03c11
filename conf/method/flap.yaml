_target_: sparsetrain.methods.flap
sparsity: 0.25
pattern: channel
refit: true
