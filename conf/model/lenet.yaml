# @package _global_
# LeNet-5. model.hidden counts the channels of its first layer.
model:
  name: lenet
  activation: relu
train:
  loss: auto
search:
  bounds: rules
  max_hidden: 64
  default_hidden: 6
