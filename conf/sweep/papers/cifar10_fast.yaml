params:
  +exp: cifar10_fast
  method: dense,rigl
  method.sparsity: 0.9

paper:
  title: "No paper: a shallow convnet for 12 epochs on CIFAR-10"
  cost: 2 CPU core-hours
  test_examples: 10000
  notes: >-
    The short recipe on CIFAR-10 (Krizhevsky 2009), with one seed and no test-time augmentation. Its
    settings were chosen for the dense network, on 5,000 held-out training images. RigL takes them
    as they are, with its own defaults.
