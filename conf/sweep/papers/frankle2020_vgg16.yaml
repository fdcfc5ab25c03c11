params:
  +exp: papers/frankle2020_vgg16
  seed: 0,1,2

paper:
  title: "Frankle et al. 2020: tickets with rewinding in VGG-16 on CIFAR-10"
  cost: 10,080 CIFAR epochs, for a GPU
  test_examples: 10000
  notes: >-
    The paper's ticket matches down to 1.2% density at the best of several rewinding steps, and this
    sweep tries one step. So the claim is for the round before, and round 20 is a plain result.
    The dense VGG-16 runs that Renda et al. released are near 93.4%, so that claim has little room.
  claims:
    - {text: Dense, of: {stage: round_00}, published: 0.937, tolerance: 0.004, source: "arXiv:1912.05671 (second-hand)"}
    - text: Ticket at 1.4% density, minus dense
      of: {stage: round_19}
      minus: {stage: round_00}
      published: 0
      bound: at_least
      tolerance: 0.002 # The paper's own meaning of matching.
      source: arXiv:1912.05671 (second-hand)
