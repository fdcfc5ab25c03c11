params:
  +exp: papers/gale2019_resnet50
cases:
  - {method.sparsity: 0.8, method.end: 78.125%} # Step 100,000.
  - method.sparsity: 0.9

paper:
  title: "Gale, Elsen and Hooker 2019: gradual magnitude pruning of ResNet-50 on ImageNet"
  source: google-research/google-research, state_of_sparsity/README.md
  cost: 205 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    Each published figure is the best of some 50 runs. Other pruning intervals with the same window
    gave 75.34 and 75.16% at 80% sparsity, and 73.69 and 73.67% at 90%. Their masks rank the stored
    weights, so a pruned weight can return; here it cannot.
  claims:
    - {text: GMP at 80% sparsity, of: {method.sparsity: 0.8}, published: 0.7558}
    - {text: GMP at 90% sparsity, of: {method.sparsity: 0.9}, published: 0.7391}
