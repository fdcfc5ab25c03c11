defaults:
  - _self_
  - data: fashion_mini
  - task: auto
  - schedule: cosine
  - optional recipe/data: ${data}
  - optional recipe/model: ${model}
  - optional recipe/pair: ${data}-${model}
  - optim: sgd # After the recipes, whose learning rates are SGD's, so that Adam brings its own.
  - method: dense # After the optimizer, so that variational dropout can choose Adam.
  - model: lenet_300_100 # After both, so that a transformer's choice of AdamW wins.
  - optional recipe/exp: ${oc.select:exp,none}-${method} # An experiment's settings for one method.

seed: 0
out: null # The run folder. By default one under results/runs/, named for the config.
device: auto # The accelerator if there is one, else cpu. Or cpu, cuda, cuda:N, xpu, mps.
threads: null # CPU threads. By default, PyTorch's choice.
rank_timeout: 30 # Minutes that a rank waits for the others.
on_code_change: stop # If your code has changed since the run was made. Or new, or keep.
preprocessing: auto # Of images: that of pretrained weights, if they bring one. Or weights, or data.
callbacks: [] # Import paths or _target_s, such as [sparsetrain.callbacks.GradientNorms].

data:
  hold_out_by: content # If there is no test split. Or position: an exact share, new as data grows.

model:
  match_classes: true # A pretrained classifier's outputs go by their names. false: by position.
  match_inputs: true # Measure what an image processor does, and tell a decoder of the padding.
  probe: true # Refuse a model that sees the future, or whose outputs depend on the batch.

task:
  penalty: null # The import path of a function of the model, which is added to the mean loss.

masks:
  include: null # Globs of the tensors to mask. By default, the layers' weights but a language head and routers.
  exclude: [] # Globs of tensors to leave dense; also first and last.
  by_method: false # true: each method chooses, so magnitude prunes a language head and wanda does not.
  all_matrices: true # false: the layers are only the conv and linear ones, routers among them.

optim:
  lr: 0.05
  weight_decay: ${needed_decay:${oc.select:method.explore,false}} # 0, or 1e-4 for topkast.
  decay_all: true # false spares biases and norms.
  layer_lr: null # Learning rates for single layers, such as {last: 0.01}.

train:
  epochs: 8 # 0 only evaluates.
  steps: null # If given, the length in steps, in place of epochs.
  flops: null # If given, the length in training FLOPs, such as 1e12, in place of both.
  batch_size: 128 # Over all ranks and micro-batches.
  drop_last: false # Whether to drop an epoch's short last batch.
  data_seed: null # If given, every round sees the same order and augmentation.
  label_smoothing: 0.0
  # Mixup and CutMix mix within a micro-batch, so accumulate and the ranks change the pairs.
  mixup: 0.0 # The Beta distribution's parameter; 0 is off.
  cutmix: 0.0 # The same for CutMix.
  rand_augment: null # RandAugment's magnitude, from 0 to 30. 9 is usual.
  random_erasing: 0.0 # The probability for each image. 0.25 is usual.
  clip_norm: null
  # The average is what is evaluated and saved, under the current masks.
  weight_average: null # A decay such as 0.999, or uniform.
  average_start: 0
  bn_batches: 0 # Re-estimate BatchNorm statistics of a copy on this many batches, to evaluate.
  score_examples: null # Examples for SNIP, GraSP and OBD. By default, one batch.
  calibration_examples: 128 # Training examples for Wanda, SparseGPT and OWL.
  calibration_order: random # Or first, for those at the start of the training split.
  # Records where early stopping would have ended: the step of the lowest validation loss, with its
  # test score. Training still runs to the end.
  validate_every: null # Such as 100it.
  precision: fp32 # bf16 or fp16 for autocast.
  # The rest may change when a run is resumed.
  accumulate: 1 # Micro-batches in each step.
  eval_every: 1ep
  log_every: null # Extra rows, without evaluation.
  eval_batch_size: 500
  tf32: true # On CUDA.
  channels_last: null # By default, for convnets wherever it is safe.
  fused: null # Fused optimizer kernels. By default, on CUDA only.
  compile: false # true, a mode such as max-autotune, or a backend.
  replay: auto # Replay ordinary steps as one CUDA graph wherever that is safe. Or true, or false.
  # auto: on a GPU, deterministic kernels wherever they exist, and a warning for each that does not.
  deterministic: auto # true stops at such an operation. false is faster, and not repeatable.
  backend: auto # The kernels of the device where they win; or sparse, masked, or a backend of your own.
  streaming: auto # Without training, a model too large for the GPU goes there block by block. Or true, false.

# Under starting masks, a gradual schedule runs from their sparsity to method.sparsity, and excluded
# tensors keep their masks. Total FLOPs and steps include the source's, except that a lottery
# round's ticket or masks do not count that round's own training.
start:
  run: null # A run folder to start from, or a folder with one run for each seed.
  stage: null # By default, the last finished stage of its main line.
  take: trained # Its weights and masks. Or shrunk (without its pruned units), ticket, weights, masks.
  # A run that neither trains nor prunes keeps the zeros without being told.
  zeros: null # If the starting weights were pruned and bring no masks: keep their zeros, or fill.

distill:
  teacher: null # A run folder, a folder with one run for each seed, or a weights file.
  stage: null # By default, the run's last dense stage.
  task_weight: 0.5 # Of the task's own loss.
  output_weight: 0.5 # Of the distance between the two models' outputs.
  outputs: auto # logits: by KL divergence. values: by squared error. auto: values for regression.
  temperature: 2.0 # For logits.
  squarehead_weight: 0.0 # Of the distance between the outputs of their blocks.
  blocks: null # Globs of those modules. By default they are found.
  other_data: false # Accept a teacher that was trained on other examples.
  allow_import: false # Build a teacher whose model is other code of yours than the student's.

benchmarks: # Zero-shot accuracy by lm-eval, after each stage. A finished run can gain it.
  tasks: [] # Such as [piqa,arc_easy]. Each adds measures such as piqa_acc.
  limit: null # Score only the first examples of each task: a count or a fraction.
  include_path: null # A folder with task files of your own.
  batch_size: 8

lora: # Train adapters under the masks, with the other weights fixed. The result is the merged model.
  rank: null # null trains the weights themselves.
  alpha: null # The product is scaled by alpha / rank. By default, twice the rank.

checkpoint:
  seconds: 30 # Time between checkpoints.
  every: null # Also at this interval, such as 1ep or 500it.

# What is not set here follows wandb's own settings, such as `wandb offline`, or the variable that
# is named below. When a saved config is repeated, those settings win over its project, group and
# tags. WANDB_DIR moves wandb's files out of the run folder. WANDB_RUN_ID counts only under an
# agent. Offline, each resume replaces the previous offline run with a complete one.
wandb:
  mode: auto # WANDB_MODE, or else online if logged in. Or online, offline, disabled.
  project: null # WANDB_PROJECT, or else sparsetrain.
  entity: null # WANDB_ENTITY, or else your default entity.
  name: null # WANDB_NAME, or else the folder's name. In a sweep, the job's swept values.
  group: null # WANDB_RUN_GROUP, or else the sweep's name.
  tags: [] # WANDB_TAGS.
  timeout: 60 # Seconds to wait for the server at the start and at the end.
