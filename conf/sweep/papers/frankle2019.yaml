params:
  +exp: papers/frankle2019_lenet
  seed: 0,1,2

paper:
  title: "Frankle and Carbin 2019: lottery tickets in LeNet-300-100 on MNIST"
  source: arXiv:1803.03635, section 2
  cost: 2 CPU core-hours
  test_examples: 10000
  measure: early_stop_test_accuracy
  notes: >-
    As in the paper, accuracy is measured at the step of the lowest validation loss. The paper has
    five trials with three reinitialisations each; this has three with one each. The steps to early
    stop vary widely: at 21% density, one of the three tickets stops later than its dense network.
  # The standard error of a difference is about 0.1 points with three seeds, and the step at which
  # a noisy validation loss is lowest moves by a third between seeds.
  claims:
    - text: Ticket at 13.5% density, minus dense
      of: {stage: round_09}
      minus: {stage: round_00}
      published: 0.003
      bound: at_least
      tolerance: 0.002
    - text: Ticket at 3.6% density, minus dense
      of: {stage: round_15}
      minus: {stage: round_00}
      published: 0
      tolerance: 0.003
      finding: >-
        The ticket at 3.6% is above dense, not level with it, and most of that comes from where the
        dense network stops. Its accuracy there is 0.27 points below that of its own last step,
        while the ticket's is the same at both. At the last step the ticket leads by 0.15, and the
        next round, at 2.9%, is level with dense.
    - text: Steps to early stop at 21% density, ticket over dense
      measure: early_stop_step
      of: {stage: round_07}
      over: {stage: round_00}
      published: 0.62
      bound: at_most
      tolerance: 0.25
    - text: Ticket at 21% density, minus reinitialised
      of: {stage: round_07}
      minus: {stage: round_07_reinit}
      published: 0.005
      tolerance: 0.003
    - text: Steps to early stop at 21% density, reinitialised over ticket
      measure: early_stop_step
      of: {stage: round_07_reinit}
      over: {stage: round_07}
      published: 2.51
      tolerance: 1.0
