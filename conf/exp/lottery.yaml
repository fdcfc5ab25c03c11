# @package _global_
# Iterative pruning with rewinding. method= gives the score, the budget and the pattern.
defaults:
  - override /method: magnitude

method:
  sparsity: null # It follows from the pruning rate and the rounds.

masks:
  exclude: [last]

lottery:
  rounds: 8 # Rounds 0 (dense) to this one.
  rate: 0.4 # The share of the remaining prunable weights that a round removes.
  layer_rates: null # Pruning rates for single layers, such as {fc2: 0.1}.
  counting: prunable # open_lth takes the share of excluded layers too, and rounds as it does.
  # rewind: weights and learning rate. lr_rewind: the learning rate only. finetune: neither.
  # never: each mask is put on the rewind weights and scored as it is, as a supermask.
  retrain: rewind
  rewind: 0 # Where retraining starts: 0, 500it, 2ep or 10%.
  finetune_lr: null # By default, the schedule's last learning rate.
  controls: [reinit] # Any of reinit, shuffle, random and signed_constant.
  control_rounds: null # By default, every round after 0.
