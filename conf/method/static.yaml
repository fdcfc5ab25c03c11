_target_: sparsetrain.methods.static
sparsity: ${implied_sparsity:${.pattern},0.9}
budget: erk
pattern: unstructured
init: null
supar: false
