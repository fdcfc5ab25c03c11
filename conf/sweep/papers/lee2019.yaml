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
    - text: Dense
      of: {method: dense}
      published: 0.983
      finding: &cause >-
        The cause was not found. Dense is above the paper's figure and SNIP below it, which suggests
        that the published runs had another recipe: the paper gives no length, and its code's
        defaults (10,000 steps without momentum) are not those of its text. That code also reports
        the best of ten checkpoints by test accuracy; the best of our 20 evaluations would add 0.13
        points at 95% and 0.03 at 98%. Three changes, each tried on seed 0 at 98%, do not close the
        gap either: from 97.05, Kaiming initialisation gives 96.79, an ERK budget 97.11, and a weight
        decay of 1e-4 gives 96.19.
    - {text: SNIP at 95% sparsity, of: {method.sparsity: 0.95}, published: 0.984, finding: *cause}
    - {text: SNIP at 98% sparsity, of: {method.sparsity: 0.98}, published: 0.976, finding: *cause}
