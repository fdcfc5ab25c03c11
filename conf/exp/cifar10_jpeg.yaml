# @package _global_
# A short ResNet-20 run on CIFAR-10's images saved as JPEG files. It needs data.root.
defaults:
  - override /data: folder
  - override /model: resnet20
  - _self_

train:
  epochs: 10
