# @package _global_
defaults:
  - override /optimizer: noncausal

side: contender
optimizer:
  terminal: zero
  alpha: 8/9
