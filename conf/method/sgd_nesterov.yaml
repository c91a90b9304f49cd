# @package _global_
defaults:
  - override /optimizer: sgd

label: Nesterov SGD
side: baseline
optimizer:
  momentum: auto
  nesterov: true
