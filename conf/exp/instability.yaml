# @package _global_
# Linear mode connectivity: two copies leave one network, and differ in their data order alone.
instability:
  at: 0 # Where the copies part: 0, 500it, 2ep or 10%. Each gets a new optimizer there.
  data_seeds: [1, 2] # One for each copy's order and augmentation.
  points: 30 # Evaluations on the line between the trained copies, ends included.
  train_examples: 10000 # The most training examples to evaluate at each point.
