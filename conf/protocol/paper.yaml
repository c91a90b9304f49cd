# @package _global_
# As the papers train: sigmoid units, the squared error and a constant learning rate.
model:
  activation: sigmoid
  bins: null
train:
  loss: squared
  schedule: constant
  warmup: 0
