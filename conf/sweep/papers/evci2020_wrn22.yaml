params:
  +exp: papers/evci2020_wrn22
  method.sparsity: 0.8
  seed: 0,1,2
cases:
  - {method: "static,set,rigl", method.budget: uniform, masks.exclude: first}
  - {method: "set,rigl", method.budget: erk}

paper:
  title: "Evci et al. 2020: RigL, SET and static masks in WRN-22-2 on CIFAR-10"
  source: varun19299/rigl-reproducibility, README.md
  cost: 3,750 CIFAR epochs, for a GPU
  test_examples: 10000
  tolerance: 0.004 # The published standard deviations reach 0.28 points.
  notes: >-
    The paper shows these only as a plot, so the targets are those of its reproduction. As there,
    biases and BatchNorm have no weight decay, and the uniform budget leaves the first convolution
    dense. Their convolutions start with variance 2 / fan-out, and ours with 2 / fan-in.
  claims:
    - {text: "Static, uniform 80%", of: {method: static}, published: 0.912}
    - {text: "SET, uniform 80%", of: {method: set, method.budget: uniform}, published: 0.927}
    - {text: "RigL, uniform 80%", of: {method: rigl, method.budget: uniform}, published: 0.926}
    - {text: "SET, ERK 80%", of: {method: set, method.budget: erk}, published: 0.929}
    - {text: "RigL, ERK 80%", of: {method: rigl, method.budget: erk}, published: 0.931}
