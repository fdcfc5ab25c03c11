# @package _global_
train:
  score_examples: 100
