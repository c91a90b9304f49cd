# @package _global_
# The Bayesian paper's baseline.
defaults:
  - override /optimizer: sgd

optimizer:
  lr: 0.1
