# @package _global_
# Linear mode connectivity: two copies leave one network, and differ in their data order alone.
# The stages are trunk, copy_1 and copy_2, whose entry has the test and training instability.
# Frankle et al. call a network stable if that is under 2 points. If the task's leading measure is
# better when lower, it serves as the error. The method must be dense, or prune at the start.
# BatchNorm statistics are interpolated with the weights. With train.bn_batches, they are
# re-estimated at each point instead, which usually lowers the barrier.
instability:
  at: 0 # Where the copies part: 0, 500it, 2ep or 10%. Each gets a new optimizer there.
  data_seeds: [1, 2] # One for each copy's order and augmentation.
  points: 30 # Evaluations on the line between the trained copies, ends included.
  train_examples: 10000 # The most training examples to evaluate at each point.
