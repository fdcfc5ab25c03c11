params:
  +exp: papers/evci2020_resnet50
  optim.lr: 0.4
  train.steps: 128000
  train.batch_size: 1024
  method: gmp
  method.start: 31.25% # Step 40,000.
cases:
  - {method.sparsity: 0.8, method.end: 78.125%} # Step 100,000.
  - {method.sparsity: 0.9, method.end: 59.375%} # Step 76,000.

paper:
  title: "Gale, Elsen and Hooker 2019: gradual magnitude pruning of ResNet-50 on ImageNet"
  source: google-research/google-research, state_of_sparsity/README.md
  cost: 205 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    Each published figure is the best of a sweep. The rate schedule here is RigL's, scaled to this
    batch size, and masks are updated every 100 steps.
  claims:
    - {text: GMP at 80% sparsity, of: {method.sparsity: 0.8}, published: 0.7558}
    - {text: GMP at 90% sparsity, of: {method.sparsity: 0.9}, published: 0.7391}
