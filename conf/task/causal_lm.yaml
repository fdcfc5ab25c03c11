_target_: sparsetrain.tasks.CausalLM
