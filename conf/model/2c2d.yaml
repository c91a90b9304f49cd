# @package _global_
# DeepOBS's two convolutions and two dense layers. model.hidden counts the channels of its first layer.
model:
  name: 2c2d
  activation: relu
train:
  loss: auto
search:
  bounds: rules
  max_hidden: 64
  default_hidden: 32
