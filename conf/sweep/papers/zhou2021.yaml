params:
  +exp: papers/zhou2021_resnet50
  method.pattern: 2:4,4:8

paper:
  title: "Zhou et al. 2021: SR-STE on ResNet-50 and ImageNet"
  source: aojunzz/NM-sparsity, classification/README.md
  cost: 240 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    Groups run along the input channels. The three-channel stem has none and stays dense, whereas
    the authors prune it. They also add PCA lighting noise, and keep the best epoch. Their BatchNorm
    sees 32 images on each of eight GPUs, as ours does with launcher.ranks=8.
  claims:
    - {text: "SR-STE, 2:4", of: {method.pattern: "2:4"}, published: 0.771}
    - {text: "SR-STE, 4:8", of: {method.pattern: "4:8"}, published: 0.774}
