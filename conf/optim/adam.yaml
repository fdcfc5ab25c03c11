_target_: sparsetrain.training.adam
lr: 0.001
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: ${needed_decay:${oc.select:method.explore,false}} # 0, or 1e-4 for topkast.
