_target_: null # The task that the data brings.
