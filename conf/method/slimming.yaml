_target_: sparsetrain.methods.slimming
sparsity: 0.5 # Of the channels.
pattern: channel
penalty: 1.0e-4
at: 50%
initial_scale: null
