# @package _global_
defaults:
  - /schema/DataSpec@_global_.dataset
  - _self_

dataset:
  name: wine
train:
  epochs: 500
  batch_size: full
