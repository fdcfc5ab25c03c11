format: 1
seed: 0
out: started
device: auto
threads: null
masks:
  include: null
  exclude: []
optim:
  lr: 0.05
  weight_decay: 0.0
  decay_all: true
  layer_lr: null
  _target_: sparsetrain.training.sgd
  momentum: 0.9
  nesterov: false
train:
  epochs: 8
  steps: 6
  batch_size: 128
  drop_last: false
  data_seed: null
  label_smoothing: 0.0
  mixup: 0.0
  clip_norm: null
  weight_average: null
  average_start: 0
  bn_batches: 0
  score_examples: null
  validate_every: null
  precision: fp32
  accumulate: 1
  eval_every: 1ep
  log_every: null
  eval_batch_size: 500
  tf32: true
  channels_last: null
  fused: null
  compile: false
  deterministic: false
  backend: masked
start:
  run: sweep
  stage: null
  take: trained
checkpoint:
  seconds: 30
  every: null
wandb:
  mode: disabled
  project: sparsetrain
  entity: null
  name: null
  group: null
  tags: []
  timeout: 60
data:
  _target_: sparsetrain.data.fashion_mini
  validation: 0
model:
  _target_: sparsetrain.models.lenet_300_100
  width: 0.01
  init: kaiming
  weights: null
  new_classifier: false
schedule:
  _target_: sparsetrain.training.cosine
  final: 0.0
  warmup: 0
method:
  _target_: sparsetrain.methods.dense
inputs:
  data: 424c5d80
  input_shape:
  - 1
  - 28
  - 28
  classes: 10
  weights: null
  start:
    experiment: 7ae997405e
    stage: train
    seed: null
    masked: true
    checksum: fb826bd1
environment:
  sparsetrain: 0.1.0
  commit: 2a80d800cf5a
  torch: 2.14.1+cu130
  device: cpu
  hardware: AMD EPYC (AVX2)
  ranks: 1
  threads: 2
stages:
- train
