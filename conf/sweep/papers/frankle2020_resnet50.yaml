params:
  +exp: papers/frankle2020_resnet50

paper:
  title: "Renda, Frankle and Carbin 2020: tickets with weight rewinding in ResNet-50 on ImageNet"
  source: lottery-ticket/rewinding-iclr20-public, vision/plot/pruned_dataframe.pkl
  cost: 900 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    Frankle et al. 2020 prune ResNet-50 in one shot. This sweep prunes 20% a round, so its targets
    are the iterative results that Renda et al. released: means of three runs, rewound to epoch 9.
    Those ran on TensorFlow, and this is one run.
  claims:
    - {text: Dense, of: {stage: round_00}, published: 0.7617}
    - {text: Ticket at 67.2% sparsity, of: {stage: round_05}, published: 0.7628}
    - {text: Ticket at 79.0% sparsity, of: {stage: round_07}, published: 0.7610}
    - {text: Ticket at 89.3% sparsity, of: {stage: round_10}, published: 0.7535}
