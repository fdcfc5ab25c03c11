params:
  seed: 0,1,2
cases:
  - {+exp: papers/han2015_lenet, model: lenet_300_100}
  - {+exp: papers/han2015_lenet5, model: lenet5}

paper:
  title: "Han et al. 2015: two LeNets lose no accuracy with a twelfth of their weights"
  source: arXiv:1506.02626, tables 1 to 3
  cost: 25 CPU core-minutes
  test_examples: 10000
  notes: >-
    Each layer keeps the share of its weights that the paper's tables give. The paper gives no
    lengths, so only the differences from dense are claimed. Training and retraining each take
    10,000 steps for LeNet-5, the length of Caffe's example, and 50,000 for LeNet-300-100. The
    learning rate falls in a straight line where Caffe's falls in a curve, the weights start from
    Glorot's distribution, and this LeNet-5 has a ReLU after each convolution.
  # Each tolerance is the published gain, so that a claim holds if no accuracy is lost.
  claims:
    - text: LeNet-300-100, pruned minus dense
      of: {model: lenet_300_100, stage: round_01}
      minus: {model: lenet_300_100, stage: round_00}
      published: 0.0005
      bound: at_least
      tolerance: 0.0005
      finding: &cause >-
        Both pruned networks end slightly below dense, by about as much as the seeds differ. The
        dense ones are close to the paper's 98.36 and 99.20%. The paper does not say how long it
        retrains, or whether it prunes these networks in several steps as it does AlexNet. This
        recipe prunes once, and no other has been tried.
    - text: LeNet-5, pruned minus dense
      of: {model: lenet5, stage: round_01}
      minus: {model: lenet5, stage: round_00}
      published: 0.0003
      bound: at_least
      tolerance: 0.0003
      finding: *cause
