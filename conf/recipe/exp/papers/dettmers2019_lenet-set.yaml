# @package _global_
method:
  interval: 1ep
  end: 100%
