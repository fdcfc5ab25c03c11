# Any class of torch.optim. Its other arguments are keys too, such as optim.alpha.
# As for an optim._target_, optim.layer_lr and optim.decay_all reach it as parameter groups.
_target_: sparsetrain.training.torch_optimizer
name: ???
lr: null # By default, that of the class.
weight_decay: null
