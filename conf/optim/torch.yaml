# Any class of torch.optim. Its other arguments are keys too, such as optim.alpha.
_target_: sparsetrain.training.torch_optimizer
name: ???
lr: null # By default, that of the class.
weight_decay: null
