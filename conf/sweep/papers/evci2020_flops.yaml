params:
  +exp: papers/evci2020_resnet50
  method.end: 25000it
cases:
  - method: dense
  - {method: rigl, method.budget: uniform, method.sparsity: "0.8,0.9,0.95", masks.exclude: first}
  - {method: rigl, method.budget: erk, method.sparsity: "0.8,0.9,0.95"}
  - {method: snfs, method.budget: erk, method.sparsity: "0.8,0.9"}
  - method: gmp
    method.budget: uniform
    method.sparsity: 0.8,0.9
    method.start: 10000it
    method.interval: 1000it
    masks.exclude: first

paper:
  title: "Evci et al. 2020: the FLOPs of RigL and its baselines on ResNet-50"
  source: google-research/rigl, README.md
  cost: 1 CPU core-minute
  untrained: {input_shape: [3, 224, 224], classes: 1000}
  tolerance: 0.01 # The sources have two decimals, and also count biases and activations.
  notes: >-
    Uniform budgets leave the first layer dense. The paper's 0.10 for uniform 90% disagrees with its
    own repository, whose figure is used here. Its sparse momentum keeps each layer's count.
  claims:
    - {text: Dense inference, measure: inference_flops, of: {method: dense}, published: 8.2e9, tolerance: 0.05e9, source: &paper "arXiv:1911.11134, figure 2"}
    - {text: Dense training, measure: training_flops, of: {method: dense}, published: 3.2e18, tolerance: 0.05e18, source: *paper}
    - {text: "RigL, uniform 80%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: uniform, method.sparsity: 0.8}, published: 0.23}
    - {text: "RigL, uniform 80%, training", measure: training_flops_share, of: {method: rigl, method.budget: uniform, method.sparsity: 0.8}, published: 0.23}
    - {text: "RigL, uniform 90%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: uniform, method.sparsity: 0.9}, published: 0.13}
    - {text: "RigL, uniform 90%, training", measure: training_flops_share, of: {method: rigl, method.budget: uniform, method.sparsity: 0.9}, published: 0.13}
    - {text: "RigL, uniform 95%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: uniform, method.sparsity: 0.95}, published: 0.08}
    - {text: "RigL, ERK 80%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.8}, published: 0.42}
    - {text: "RigL, ERK 80%, training", measure: training_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.8}, published: 0.42}
    - {text: "RigL, ERK 90%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.9}, published: 0.24}
    - {text: "RigL, ERK 90%, training", measure: training_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.9}, published: 0.24}
    - {text: "RigL, ERK 95%, inference", measure: inference_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.95}, published: 0.12}
    - {text: "RigL, ERK 95%, training", measure: training_flops_share, of: {method: rigl, method.budget: erk, method.sparsity: 0.95}, published: 0.13}
    - {text: "Sparse momentum, ERK 80%, training", measure: training_flops_share, of: {method: snfs, method.sparsity: 0.8}, published: 0.61, source: *paper}
    - {text: "Sparse momentum, ERK 90%, training", measure: training_flops_share, of: {method: snfs, method.sparsity: 0.9}, published: 0.50, source: *paper}
    - {text: "Gradual pruning, 80%, training", measure: training_flops_share, of: {method: gmp, method.sparsity: 0.8}, published: 0.56, source: *paper}
    - {text: "Gradual pruning, 90%, training", measure: training_flops_share, of: {method: gmp, method.sparsity: 0.9}, published: 0.51, source: *paper}
