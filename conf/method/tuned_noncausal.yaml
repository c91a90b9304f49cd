# @package _global_
defaults:
  - override /optimizer: noncausal

label: non-causal
side: contender
optimizer:
  alpha: auto
