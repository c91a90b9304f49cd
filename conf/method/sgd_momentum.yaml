# @package _global_
defaults:
  - override /optimizer: sgd

optimizer:
  momentum: 0.9
