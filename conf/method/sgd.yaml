# @package _global_
defaults:
  - override /optimizer: sgd

label: SGD
side: baseline
