params:
  +exp: papers/renda2020_resnet50

paper:
  title: "Renda, Frankle and Carbin 2020: learning-rate rewinding in ResNet-50 on ImageNet"
  source: lottery-ticket/rewinding-iclr20-public, vision/plot/pruned_dataframe.pkl
  cost: 810 ImageNet epochs, for GPUs
  test_examples: 50000
  notes: >-
    The published runs reached 76.17, 75.87 and 76.28% against a dense 76.17%. They ran on
    TensorFlow, and this is one run.
  claims:
    - text: 5.96× compression, minus dense
      of: {stage: round_08}
      minus: {stage: round_00}
      published: -0.0006
      bound: at_least
      tolerance: 0.003
