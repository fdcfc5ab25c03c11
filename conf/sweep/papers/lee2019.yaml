params:
  +exp: papers/lee2019_lenet
  method: dense,snip
  method.sparsity: 0.95,0.98
  seed: 0,1,2

paper:
  title: "Lee, Ajanthan and Torr 2019: SNIP on LeNet-300-100 and MNIST"
  source: arXiv:1810.02340, table 1
  cost: 15 CPU core-minutes
  test_examples: 10000
  tolerance: 0.0025 # 0.2 points between honest reruns, and the paper's rounding to 0.1.
  notes: >-
    The paper gives no training length; this is 100 epochs. Its code also masks biases and draws
    new weights after pruning; this masks weights only and trains those that were scored.
  claims:
    - {text: Dense, of: {method: dense}, published: 0.983}
    - {text: SNIP at 95% sparsity, of: {method.sparsity: 0.95}, published: 0.984}
    - {text: SNIP at 98% sparsity, of: {method.sparsity: 0.98}, published: 0.976}
