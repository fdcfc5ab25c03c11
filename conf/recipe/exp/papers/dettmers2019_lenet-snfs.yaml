# @package _global_
method:
  interval: 1ep
