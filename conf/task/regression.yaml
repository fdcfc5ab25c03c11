_target_: sparsetrain.tasks.Regression
