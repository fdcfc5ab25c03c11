_target_: sparsetrain.methods.shortgpt
sparsity: 0.25
