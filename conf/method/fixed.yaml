_target_: sparsetrain.methods.fixed
masks: null # A file of masks. By default, the zeros of the starting weights.
