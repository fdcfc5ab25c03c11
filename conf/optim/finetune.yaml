# AdamW at a learning rate that suits pretrained transformers.
defaults: [adamw, _self_]
lr: ${finetuning_rate:${oc.select:lora.rank,null}} # 5e-5, or 2e-4 with lora.rank.
