# @package _global_
defaults:
  - override /optimizer: noncausal

optimizer:
  blend: sum
