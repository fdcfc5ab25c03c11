params:
  +exp: papers/peste2021_resnet50
  method.sparsity: 0.8,0.9,0.95

paper:
  title: "Peste et al. 2021: AC/DC on ResNet-50 and ImageNet"
  source: IST-DASLab/ACDC, README.md
  cost: 300 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    The authors train in fp16, set the learning rate once an epoch, and keep the best sparse epoch.
  claims:
    - {text: AC/DC at 80% sparsity, of: {method.sparsity: 0.8}, published: 0.7645}
    - {text: AC/DC at 90% sparsity, of: {method.sparsity: 0.9}, published: 0.7503}
    - {text: AC/DC at 95% sparsity, of: {method.sparsity: 0.95}, published: 0.7314}
