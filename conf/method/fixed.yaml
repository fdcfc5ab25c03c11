_target_: sparsetrain.experiments.fixed_masks.fixed
masks: null # A file of masks. By default, the zeros of the starting weights.
