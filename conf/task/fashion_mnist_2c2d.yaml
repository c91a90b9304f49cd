# @package _global_
# 2c2d on Fashion-MNIST, as in DeepOBS's fmnist_2c2d. See docs/tasks.md.
defaults:
  - override /dataset: fashion_mnist
  - override /model: 2c2d
  - override /search: none

train:
  epochs: 100
  batch_size: 128
  warmup: 0
  schedule: constant
search:
  repeats: 1
