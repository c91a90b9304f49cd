# @package _global_
defaults:
  - /schema/EvidenceSpec@_global_.optimizer
  - _self_

model:
  activation: tanh
search:
  max_hidden: 32 # with one feature the heuristic bound is one unit per row, and a step costs the width squared
train:
  epochs: 120 # Levenberg–Marquardt steps
  batch_size: full
  loss: auto
  dtype: float64
  warmup: 0
  schedule: constant
