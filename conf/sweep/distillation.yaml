# Training at 98% sparsity, with and without a teacher. Run +sweep=teachers first.
params:
  +exp: train
  method: static,rigl,gmp
  method.sparsity: 0.98
  distill.teacher: null,results/runs/teachers
  seed: 0,1,2
