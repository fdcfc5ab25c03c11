params:
  +exp: papers/ramanujan2020_resnet50

paper:
  title: "Ramanujan et al. 2020: edge-popup in an untrained ResNet-50 on ImageNet"
  source: allenai/hidden-networks, README.md
  cost: 100 ImageNet epochs, for GPUs
  test_examples: 50000
  notes: >-
    The authors' classifier has no bias, and they set the learning rate once an epoch.
  claims:
    - {text: Signed constant weights at 30% density, of: {stage: train}, published: 0.686, tolerance: 0.01}
