# @package _global_
defaults:
  - override /optimizer: noncausal

label: previous terminal
side: contender
optimizer:
  terminal: previous
  alpha: auto:0.4:1.4
