# @package _global_
defaults:
  - override /optimizer: noncausal

label: moving order
side: contender
optimizer:
  alpha: auto
  final_alpha: 1
