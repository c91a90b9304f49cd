# @package _global_
defaults:
  - /schema/DataSpec@_global_.dataset
  - _self_

dataset:
  name: fashion_mnist
  root: ${oc.env:FRACBP_DATA,null}
train:
  epochs: 5
  batch_size: 100
search:
  repeats: 2 # 12,000 validation samples per fold give a low-noise estimate
  default_hidden: 100
