_target_: sparsetrain.methods.snip
sparsity: ${implied_sparsity:${.pattern},0.9}
budget: global
pattern: unstructured
init: null
batch_norm: null
