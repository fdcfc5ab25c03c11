defaults:
  - _self_
  - data: fashion_mini
  - model: lenet_300_100
  - schedule: cosine
  - optional recipe/data: ${data}
  - optional recipe/model: ${model}
  - optional recipe/pair: ${data}-${model}
  - optim: sgd # After the recipes, whose rates are SGD's, so that Adam brings its own.
  - method: dense

seed: 0
out: null # The run folder. By default one under results/runs/, named for the config.
device: auto # cuda, mps or cpu; auto takes the first that is there.
threads: null # CPU threads. By default, PyTorch's choice.
on_code_change: stop # If your code has changed since the run was made. Or new, or keep.

masks:
  include: null # Globs of the tensors to mask. By default, all conv and linear weights.
  exclude: [] # Globs of tensors to leave dense; also first and last.

optim:
  lr: 0.05
  weight_decay: 0.0
  decay_all: true # false spares biases and norms.
  layer_lr: null # Rates for single layers, such as {last: 0.01}.

train:
  epochs: 8 # 0 only evaluates.
  steps: null # If given, the length in steps, in place of epochs.
  batch_size: 128 # Over all ranks and micro-batches.
  drop_last: false # Whether to drop an epoch's short last batch.
  data_seed: null # If given, every round sees the same order and augmentation.
  label_smoothing: 0.0
  mixup: 0.0 # The Beta distribution's parameter; 0 is off.
  clip_norm: null
  weight_average: null # A decay such as 0.999, or uniform.
  average_start: 0
  bn_batches: 0 # Re-estimate BatchNorm statistics on this many batches before evaluating.
  score_examples: null # Examples for SNIP and GraSP. By default, one batch.
  validate_every: null # Such as 100it: also record the step of the lowest validation loss.
  precision: fp32 # bf16 or fp16 for autocast.
  # The rest may change when a run is resumed.
  accumulate: 1 # Micro-batches in each step.
  eval_every: 1ep
  log_every: null # Extra rows, without evaluation.
  eval_batch_size: 500
  tf32: true # On CUDA.
  channels_last: null # By default, for convnets wherever it is safe.
  fused: null # Fused optimizer kernels. By default, on CUDA only.
  compile: false # true, or the name of a torch.compile backend.
  deterministic: false # Deterministic kernels, for bit-identical runs on CUDA.
  backend: auto # sparse or masked; auto is sparse for uncompiled fp32 on the CPU.

start:
  run: null # A run folder to start from, or a folder with one run for each seed.
  stage: null # By default, the last finished stage of its main line.
  take: trained # Its weights and masks. Or ticket (masks, rewind weights), weights, masks.

checkpoint:
  seconds: 30 # Time between checkpoints.
  every: null # Also at this interval, such as 1ep or 500it.

wandb:
  mode: auto # Online if logged in, and otherwise offline. Or online, offline, disabled.
  project: sparsetrain
  entity: null
  name: null
  group: null
  tags: []
  timeout: 60 # Seconds to wait for the server at the start and at the end.
