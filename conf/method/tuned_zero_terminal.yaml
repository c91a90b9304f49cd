# @package _global_
defaults:
  - override /optimizer: noncausal

label: zero terminal
side: contender
optimizer:
  terminal: zero
  alpha: auto:0.4:1.4
