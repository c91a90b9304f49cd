# @package _global_
# A wide ResNet on CIFAR-100, with the stages and the schedule of DeepOBS's cifar100_wrn164. See docs/tasks.md.
defaults:
  - override /dataset: cifar100
  - override /model: resnet
  - override /search: none

model:
  depth: 2
train:
  epochs: 160
  batch_size: 128
  warmup: 0
  schedule: step
  crop: 4
  flip: true
search:
  repeats: 1
  default_hidden: 64
