# Muon for the linear layers' matrices, and AdamW for the rest.
defaults: [torch, _self_]
name: Muon
lr: 0.003
weight_decay: 0.01
decay_all: false
adjust_lr_fn: match_rms_adamw # So that AdamW's learning rates suit it.
adamw_lr: 0.001 # For the parameters that Muon does not take.
