# @package _global_
# The protocol of oneshot_lm, cut down to what two CPU cores do in minutes.
defaults:
  - oneshot_lm
  - _self_

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # In bfloat16, the last digits would depend on the processor.

data:
  length: 256
  test_windows: 64

train:
  calibration_examples: 32
  calibration_order: first
  eval_batch_size: 4
