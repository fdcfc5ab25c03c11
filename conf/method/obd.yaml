_target_: sparsetrain.methods.obd
sparsity: ${implied_sparsity:${.pattern},0.9}
budget: ${usual_budget:${.pattern}} # global, or uniform for channels and heads.
pattern: unstructured
at: 0
