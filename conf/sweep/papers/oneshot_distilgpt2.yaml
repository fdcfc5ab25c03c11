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
  - {method: magnitude, method.budget: uniform, method.sparsity: "0.5,0.7"}
  - {method: magnitude, method.budget: uniform, method.pattern: "2:4"}
  - method: wanda,ria,sparsegpt
    method.sparsity: 0.5,0.7
    train.calibration_examples: 32
    train.calibration_order: first
  - method: wanda,ria,sparsegpt
    method.pattern: "2:4"
    train.calibration_examples: 32
    train.calibration_order: first

paper:
  title: "No paper: DistilGPT-2 pruned in one shot, on WikiText-2"
  cost: 10 minutes on two CPU cores
  test_examples: 16
  source: >-
    The SparseGPT authors' code at commit 147d215, with Wanda's statistics, on the same windows. RIA's
    figure is from a separate implementation of the paper's score, and not from its authors' code
  notes: >-
    A small comparison with no training. WikiText-2's raw rows (Merity et al. 2016) are joined by
    blank lines and cut into windows of 256 tokens. The first 32 of the validation file calibrate,
    and the first 16 of the test file score. The four matrices of each block are pruned, and the
    embeddings and the head stay dense, so the sparsity of all linear weights is lower than the
    method's. Papers calibrate on C4 and score longer windows, so their figures do not compare.
  claims:
    - text: Dense perplexity
      of: {method: dense}
      published: 67.29
      tolerance: 0.1
    - text: Wanda at 50%
      of: {method: wanda, method.sparsity: 0.5}
      published: 96.08
      bound: no_worse
      tolerance: 1.92
    - text: RIA at 50%
      of: {method: ria, method.sparsity: 0.5}
      published: 103.82
      tolerance: 5.19
    - text: SparseGPT at 50%
      of: {method: sparsegpt, method.sparsity: 0.5}
      published: 83.22
      bound: no_worse
      tolerance: 1.66
