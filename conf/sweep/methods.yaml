# Five methods at three sparsities, and dense, on the embedded data.
params:
  +exp: train
  method: dense,static,snip,set,rigl,gmp
  method.sparsity: 0.9,0.95,0.98
  seed: 0,1
