_target_: sparsetrain.methods.sste
sparsity: ${implied_sparsity:${.pattern},0.5}
pattern: '2:4'
transposable: false
interval: 1
