_target_: sparsetrain.methods.wanda
sparsity: ${implied_sparsity:${.pattern},0.5}
budget: uniform
pattern: unstructured
blocks: null
score: wanda
compare: output
