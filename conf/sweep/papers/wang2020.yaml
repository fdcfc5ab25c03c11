params:
  +exp: papers/wang2020_vgg19
  seed: 0,1,2
cases:
  - {method: "snip,grasp", method.sparsity: "0.9,0.95,0.98"}
  - {method: synflow, method.sparsity: 0.9}

paper:
  title: "Wang, Zhang and Grosse 2020: SNIP, GraSP and SynFlow on VGG-19 and CIFAR-10"
  source: arXiv:2002.07376 (second-hand)
  cost: 3,360 CIFAR epochs, for a GPU
  test_examples: 10000
  tolerance: 0.005
  notes: >-
    The authors' script reports the best test epoch, and this the last. Their GraSP scores ten
    examples of each class, and this 100 random ones. Their VGG has no convolution biases, starts
    with variance 2 / fan-out, and has a classifier with deviation 0.01, which GraSP redraws for
    scoring. At 98% that moves the classifier's density from 61 to 32% under SNIP, and from 56 to
    45% under GraSP. SNIP at 98% is close to collapse, so expect a wide spread between seeds.
  claims:
    - {text: SNIP at 90% sparsity, of: {method: snip, method.sparsity: 0.9}, published: 0.9363}
    - {text: SNIP at 95% sparsity, of: {method: snip, method.sparsity: 0.95}, published: 0.9343}
    - {text: SNIP at 98% sparsity, of: {method: snip, method.sparsity: 0.98}, published: 0.9205}
    - {text: GraSP at 90% sparsity, of: {method: grasp, method.sparsity: 0.9}, published: 0.9330}
    - {text: GraSP at 95% sparsity, of: {method: grasp, method.sparsity: 0.95}, published: 0.9304}
    - {text: GraSP at 98% sparsity, of: {method: grasp, method.sparsity: 0.98}, published: 0.9219}
    - {text: SynFlow at 90% sparsity, of: {method: synflow}, published: 0.9335, source: "arXiv:2106.10404 (second-hand)"}
