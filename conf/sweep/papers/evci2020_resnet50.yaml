params:
  +exp: papers/evci2020_resnet50
  method.sparsity: 0.8,0.9
cases:
  - method: dense
  - {method: "static,set,rigl", method.budget: uniform, masks.exclude: first}
  - {method: rigl, method.budget: erk}

paper:
  title: "Evci et al. 2020: RigL, SET and static masks in ResNet-50 on ImageNet"
  source: arXiv:1911.11134, figure 2
  cost: 920 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    The authors' convolutions start with variance 1 / fan-in, and their classifier with deviation
    0.01. Their released code has no warm-up. The five epochs here are the paper's (unverified).
  claims:
    - {text: Dense, of: {method: dense}, published: 0.768}
    - {text: "Static, uniform 80%", of: {method: static, method.budget: uniform, method.sparsity: 0.8}, published: 0.706}
    - {text: "Static, uniform 90%", of: {method: static, method.budget: uniform, method.sparsity: 0.9}, published: 0.658}
    - {text: "SET, uniform 80%", of: {method: set, method.budget: uniform, method.sparsity: 0.8}, published: 0.729}
    - {text: "SET, uniform 90%", of: {method: set, method.budget: uniform, method.sparsity: 0.9}, published: 0.696}
    - {text: "RigL, uniform 80%", of: {method: rigl, method.budget: uniform, method.sparsity: 0.8}, published: 0.746}
    - {text: "RigL, uniform 90%", of: {method: rigl, method.budget: uniform, method.sparsity: 0.9}, published: 0.720}
    - {text: "RigL, ERK 80%", of: {method: rigl, method.budget: erk, method.sparsity: 0.8}, published: 0.751}
    - {text: "RigL, ERK 90%", of: {method: rigl, method.budget: erk, method.sparsity: 0.9}, published: 0.730}
