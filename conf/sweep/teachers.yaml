# Three dense networks, for +sweep=distillation to learn from.
params:
  +exp: train
  seed: 0,1,2
