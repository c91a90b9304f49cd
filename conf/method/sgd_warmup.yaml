# @package _global_
defaults:
  - override /optimizer: sgd

side: baseline
train:
  warmup: 300
