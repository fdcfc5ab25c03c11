_target_: sparsetrain.methods.mest
sparsity: 0.9
budget: uniform
mutation: null
soft: false
gradient_weight: 0.01
end: 75%
interval: null
