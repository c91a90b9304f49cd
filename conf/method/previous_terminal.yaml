# @package _global_
defaults:
  - override /optimizer: noncausal

side: contender
optimizer:
  terminal: previous
  alpha: 8/9
