# @package _global_
defaults:
  - override /optimizer: noncausal

label: non-causal + momentum
side: contender
optimizer:
  alpha: auto
  momentum: 0.9
