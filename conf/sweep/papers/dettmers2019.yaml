params:
  +exp: papers/dettmers2019_lenet
  method: dense,snfs,set
  method.sparsity: 0.95,0.98,0.99
  seed: 0,1,2

paper:
  title: "Dettmers and Zettlemoyer 2019: sparse momentum and SET on LeNet-300-100 and MNIST"
  source: TimDettmers/sparse_learning, results/MNIST_sparse_summary.csv
  cost: 80 CPU core-minutes
  test_examples: 10000
  tolerance: 0.002 # The authors' own two tables of these runs differ by that much.
  notes: >-
    The source does not say how its SET was set up. Here it has the Erdős–Rényi budget and the
    update in each epoch of SET's own paper, with a drop fraction that falls from 0.3 to 0.
  claims:
    - {text: Dense, of: {method: dense}, published: 0.9869}
    - {text: Sparse momentum at 5% density, of: {method: snfs, method.sparsity: 0.95}, published: 0.9853}
    - {text: Sparse momentum at 2% density, of: {method: snfs, method.sparsity: 0.98}, published: 0.9820}
    - {text: Sparse momentum at 1% density, of: {method: snfs, method.sparsity: 0.99}, published: 0.9753}
    - text: SET at 5% density
      of: {method: set, method.sparsity: 0.95}
      published: 0.9814
      finding: &cause >-
        SET does better here than published, and the result depends on its budget, which the source
        does not give. With a uniform budget, seed 0 reaches 98.20 at 5% density, which is
        within the tolerance, but only 77.46 at 1%, where the classifier keeps ten weights. So
        neither budget gives all three published figures.
    - {text: SET at 2% density, of: {method: set, method.sparsity: 0.98}, published: 0.9774, finding: *cause}
    - {text: SET at 1% density, of: {method: set, method.sparsity: 0.99}, published: 0.9580, finding: *cause}
