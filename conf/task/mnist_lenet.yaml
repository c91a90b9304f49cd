# @package _global_
# LeNet-5 on MNIST. See docs/tasks.md.
defaults:
  - override /dataset: mnist
  - override /model: lenet
  - override /search: none

train:
  epochs: 20
  batch_size: 128
search:
  repeats: 1
