# Whether seeding the second moments of revived weights helps under AdamW, on images and on text.
params:
  +exp: train
  method: rigl,set
  method.sparsity: 0.9
  method.seed_moments: false,true
  train.eval_every: 100%
  train.backend: masked
  seed: 0,1,2
cases:
  - data: fashion_mnist
    data.validation: 10000
    optim: adamw
    method.interval: 100
    train.steps: 4000
  # Unseeded steps are larger, so they might only make up for a learning rate that is too low.
  - data: fashion_mnist
    data.validation: 10000
    optim: adamw
    method.interval: 100
    train.steps: 4000
    method: rigl
    optim.lr: 0.003,0.01
  - data: tiny_shakespeare
    data.validation: 0.05
    model: gpt
    optim.lr: 0.01
    method.interval: 50
    train.steps: 1500
    train.batch_size: 16
