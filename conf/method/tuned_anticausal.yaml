# @package _global_
defaults:
  - override /optimizer: anticausal

label: anti-causal
side: contender
optimizer:
  alpha: auto
