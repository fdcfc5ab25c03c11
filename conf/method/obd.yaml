_target_: sparsetrain.methods.obd
sparsity: ${implied_sparsity:${.pattern},0.9}
budget: global
pattern: unstructured
at: 0
