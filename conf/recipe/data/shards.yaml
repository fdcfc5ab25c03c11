# @package _global_
defaults:
  - imagenet
