params:
  +exp: papers/frankle2020_cifar10
  seed: 0,1,2

paper:
  title: "Frankle et al. 2020: tickets with rewinding in ResNet-20 on CIFAR-10"
  cost: 4,800 CIFAR epochs, for a GPU
  test_examples: 10000
  notes: >-
    The paper's ticket matches down to 13.4% density at the best of several rewinding steps, and this
    sweep tries one step. So the claim is for the round before, and round 9 is a plain result.
  claims:
    - {text: Dense, of: {stage: round_00}, published: 0.917, tolerance: 0.004, source: "arXiv:1912.05671 (second-hand)"}
    - text: Ticket at 16.8% density, minus dense
      of: {stage: round_08}
      minus: {stage: round_00}
      published: 0
      bound: at_least
      tolerance: 0.002 # The paper's own meaning of matching.
      source: arXiv:1912.05671 (second-hand)
