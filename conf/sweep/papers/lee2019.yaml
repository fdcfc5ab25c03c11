params:
  +exp: papers/lee2019_lenet
  method: dense,snip
  method.sparsity: 0.95,0.98
  seed: 0,1,2

paper:
  title: "Lee, Ajanthan and Torr 2019: SNIP on LeNet-300-100 and MNIST"
  source: arXiv:1810.02340, table 1
  cost: 25 CPU core-minutes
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
        The cause is not known, and it is not the mask: that equals the one of another
        implementation, ganguli-lab/Synaptic-Flow. The authors' code differs from the paper's text.
        It starts from variance 1 / fan-in, draws new weights after scoring, prunes the biases, and
        reports the best checkpoint by test accuracy. A plain loop with all of those choices gave
        98.41, 98.10 and 97.1 at 90, 95 and 98% sparsity (one seed, and two at 98%). So it matches
        the paper's figure 3 at 90%, and misses table 1 as we do. Table 1 is also hard to square
        with that figure, since its 95% sparse network is no worse than the figure's 90% sparse
        one. Dense is above the paper's figure, which gives no training length.
    - {text: SNIP at 95% sparsity, of: {method.sparsity: 0.95}, published: 0.984, finding: *cause}
    - {text: SNIP at 98% sparsity, of: {method.sparsity: 0.98}, published: 0.976, finding: *cause}
