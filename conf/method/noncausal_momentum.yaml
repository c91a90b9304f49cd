# @package _global_
defaults:
  - override /optimizer: noncausal

side: contender
optimizer:
  momentum: 0.9
