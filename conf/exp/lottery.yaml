# @package _global_
# Iterative pruning with rewinding. method= gives the score, the budget and the pattern.
# Each round prunes as that one-shot method would, under the masks of the round before:
# - lamp and snip rank by their scores, and wanda calibrates the previous round's trained network.
# - sparsegpt also refits the kept weights, so it needs retrain=lr_rewind or finetune, and no N:M.
# - budget=uniform removes the rate from every layer.
# - budget=owl shares the remaining weights out by the outliers that are left.
# - budget=flops removes the rate of the FLOPs that the prunable layers still cost.
# - pattern=channel removes whole channels, and the rate is then a share of the channels.
# - pattern=2:4 spares the best 2 of every 4 weights, until only those are left.
defaults:
  - override /method: magnitude

method:
  sparsity: null # It follows from the pruning rate and the rounds.

masks:
  exclude: [last]

lottery:
  rounds: 8 # Rounds 0 (dense) to this one. It ends early if a round would remove no weight.
  rate: 0.4 # The share of the remaining prunable weights that a round removes.
  layer_rates: null # Pruning rates for single layers, such as {fc2: 0.1}.
  counting: prunable # open_lth takes the share of excluded layers too, and rounds as it does.
  # rewind: weights and learning rate. lr_rewind: the learning rate only. finetune: neither.
  # Rewinding the weights includes biases and BatchNorm statistics.
  # never: each mask is ranked on round 0's final weights, put on the rewind weights, and scored
  # untrained, as a supermask.
  retrain: rewind
  rewind: 0 # Where retraining starts: 0, 500it, 2ep or 10%.
  finetune_lr: null # By default, the schedule's last learning rate.
  # reinit draws new weights, and does not rescale them. The others take round 0's unmasked weights:
  # those of the rewind step under rewind and never, and otherwise its final ones.
  controls: [reinit] # Any of reinit, shuffle, random and signed_constant.
  control_rounds: null # By default, every round after 0.
