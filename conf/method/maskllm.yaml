defaults:
  - override /optim@_global_.optim: adamw # Under SGD its logits hardly move.

_target_: sparsetrain.methods.maskllm
pattern: '2:4'
prior: null # sparsegpt, wanda or ria. By default, the masks that the run starts from, or magnitude's.
prior_strength: 3.0
logit_lr: 5.0e-4
weight_reward: 1.0e-5
