# @package _global_
defaults:
  - /schema/DataSpec@_global_.dataset
  - _self_

dataset:
  name: boston
train:
  epochs: 1000
  batch_size: full
