_target_: sparsetrain.methods.ria
sparsity: ${implied_sparsity:${.pattern},0.5}
budget: uniform
pattern: unstructured
blocks: null
