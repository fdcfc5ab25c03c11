params:
  +exp: papers/frankle2020_resnet50
  lottery.retrain: lr_rewind
  lottery.rewind: 0
  lottery.rounds: 8

paper:
  title: "Renda, Frankle and Carbin 2020: learning-rate rewinding in ResNet-50 on ImageNet"
  source: arXiv:2003.02389 (unverified)
  cost: 810 ImageNet epochs, for GPUs
  test_examples: 50000
  claims:
    - text: 5.96× compression, minus dense
      of: {stage: round_08}
      minus: {stage: round_00}
      published: 0
      bound: at_least
      tolerance: 0.003
