params:
  +exp: papers/frankle2020_resnet50

paper:
  title: "Frankle et al. 2020: tickets with rewinding in ResNet-50 on ImageNet"
  source: JJGO/shrinkbench, its table of existing results (second-hand)
  cost: 890 ImageNet epochs, for GPUs
  test_examples: 50000
  tolerance: 0.005
  notes: >-
    Rewound to epoch 10. The source gives 70, 80 and 90% sparsity; the nearest rounds have 67.2,
    79.0 and 89.3%.
  claims:
    - {text: Dense, of: {stage: round_00}, published: 0.7614}
    - {text: Ticket at about 70% sparsity, of: {stage: round_05}, published: 0.7593}
    - {text: Ticket at about 80% sparsity, of: {stage: round_07}, published: 0.7554}
    - {text: Ticket at about 90% sparsity, of: {stage: round_10}, published: 0.7366}
