_target_: sparsetrain.tasks.Classification
