_target_: sparsetrain.methods.sparsegpt
sparsity: ${implied_sparsity:${.pattern},0.5}
budget: uniform
pattern: unstructured
blocks: null
damping: 0.01
block_size: 128
bits: null
