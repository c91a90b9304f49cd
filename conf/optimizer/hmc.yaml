# @package _global_
defaults:
  - /schema/HMCSpec@_global_.optimizer
  - override /search: none # the posterior averages out redundant units, so a wide network does not overfit
  - _self_

model:
  activation: tanh
search:
  default_hidden: 50
train:
  epochs: 2000 # trajectories
  batch_size: full
  loss: auto
  warmup: 0
  schedule: constant
