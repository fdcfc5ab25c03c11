params:
  +exp: papers/kusupati2020_resnet50

paper:
  title: "Kusupati et al. 2020: STR on ResNet-50 and ImageNet"
  source: RAIVNLab/STR, README.md
  cost: 100 ImageNet epochs, for GPUs
  test_examples: 50000
  notes: >-
    The authors' weights start with variance 2 / fan-in, their classifier has no bias, and they set
    the learning rate once an epoch. The network is dense until about epoch 28, by design.
  claims:
    - {text: Sparsity reached, measure: sparsity, of: {stage: train}, published: 0.9023, tolerance: 0.01}
    - {text: STR, of: {stage: train}, published: 0.7431, tolerance: 0.005}
