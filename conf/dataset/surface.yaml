# @package _global_
defaults:
  - /schema/SurfaceSpec@_global_.dataset
  - _self_

model:
  activation: tanh
search:
  default_hidden: 12
train:
  epochs: 500
  batch_size: full
