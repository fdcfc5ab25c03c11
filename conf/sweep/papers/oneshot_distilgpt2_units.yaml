# It needs data.train and data.test: WikiText-2's wiki.valid.raw and wiki.test.raw.
params:
  +exp: train
  model: hf
  model.name: distilbert/distilgpt2
  data: text
  data.lines_as_rows: true
  data.length: 256
  data.test_windows: 16
  train.epochs: 0
cases:
  - method: dense
  - {method: magnitude, method.pattern: "channel,head", method.sparsity: 0.25}
  - method: flap
    method.pattern: channel,head
    method.refit: true,false
    method.sparsity: 0.25
    train.calibration_examples: 32
    train.calibration_order: first
  - method: shortgpt
    method.sparsity: 0.17
    train.calibration_examples: 32
    train.calibration_order: first

paper:
  title: "No paper: DistilGPT-2 without a quarter of its neurons or heads, or without a block"
  cost: 10 minutes on two CPU cores
  test_examples: 16
  source: >-
    A separate implementation of the papers' rules, on the same windows, and not their authors'
    code. It takes all statistics from the dense model
  notes: >-
    A small comparison with no training. WikiText-2's raw rows (Merity et al. 2016) are joined by
    blank lines and cut into windows of 256 tokens. The first 32 of the validation file calibrate,
    and the first 16 of the test file score. Each block loses a quarter of its MLP's neurons, or of
    its heads. ShortGPT drops one of the six blocks. The refit is no part of FLAP's paper.
  claims:
    - text: Dense perplexity
      of: {method: dense}
      published: 67.29
      tolerance: 0.1
    - text: FLAP with the refit, on neurons
      of: {method: flap, method.pattern: channel, method.refit: true}
      published: 76.70
      bound: no_worse
      tolerance: 2.30
    - text: FLAP with the refit, on heads
      of: {method: flap, method.pattern: head, method.refit: true}
      published: 71.69
      bound: no_worse
      tolerance: 2.15
    - text: FLAP without it, on neurons
      of: {method: flap, method.pattern: channel, method.refit: false}
      published: 81.56
      tolerance: 2.45
    - text: FLAP without it, on heads
      of: {method: flap, method.pattern: head, method.refit: false}
      published: 76.51
      tolerance: 2.30
    - text: ShortGPT
      of: {method: shortgpt}
      published: 109.36
      tolerance: 3.28
