# @package _global_
defaults:
  - override /optimizer: noncausal

label: lagged terminal
side: contender
optimizer:
  terminal: previous
  lag: 5
  alpha: auto:0.4:1.4
