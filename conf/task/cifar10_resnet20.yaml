# @package _global_
# ResNet-20 on CIFAR-10, with the schedule of He, Zhang, Ren & Sun. See docs/tasks.md.
defaults:
  - override /dataset: cifar10
  - override /model: resnet
  - override /search: none

model:
  depth: 3
train:
  epochs: 164 # 64,000 steps
  batch_size: 128
  warmup: 0
  schedule: step
  crop: 4
  flip: true
search:
  repeats: 1
