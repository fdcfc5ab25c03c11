# It needs data.root, and starts from the dense run whose command is in the notes.
params:
  +exp: cifar10_fast
  start.run: results/runs/cifar10_dense
  train.precision: bf16
cases:
  - {method: dense, train.epochs: 0}
  - method: magnitude
    method.pattern: channel8
    method.budget: flops
    method.sparsity: 0.5
    train.epochs: 2

paper:
  title: "No paper: the shallow convnet at half its FLOPs, on CIFAR-10"
  cost: 6 minutes on one CPU core with bf16 instructions, after 35 for the dense network
  test_examples: 10000
  latency_batch_size: 128
  notes: >-
    The dense network comes from +exp=cifar10_fast train.precision=bf16
    out=results/runs/cifar10_dense. It loses whole channels by group magnitude, in widths that are
    multiples of 8, and recovers for two epochs under the same recipe. Nothing was tuned, and there
    is one seed.
