# @package _global_
defaults:
  - override /optimizer: causal

label: causal
side: contender
optimizer:
  alpha: auto
