# It needs data.root: a folder that scripts/split_imagenet_sample.py has made.
params:
  +exp: train
  model: timm
  model.name: resnet18.a1_in1k
  data: imagenet
  masks.exclude: "[first,last]"
  train.epochs: 0
  train.eval_batch_size: 32
cases:
  - method: dense
  - {method: "magnitude,wanda,sparsegpt", method.budget: uniform, method.sparsity: "0.5,0.7"}
  - {method: "magnitude,wanda,sparsegpt", method.budget: uniform, method.pattern: "2:4"}

paper:
  title: "No paper: a pretrained ResNet-18 pruned in one shot, on a sample of ImageNet"
  cost: 10 minutes on two CPU cores
  test_examples: 750
  notes: >-
    A small comparison with no training, and no new BatchNorm statistics. The images are one of each
    ImageNet class (Deng et al.; EliSchwartz/imagenet-sample-images), and not the official validation
    set, so this is no ImageNet result. Those of every fourth class are for calibration, which draws
    128 of them, and the other 750 score, with a standard error of up to 1.8 points. The first and
    the last layer stay dense, and each other one has the method's sparsity.
