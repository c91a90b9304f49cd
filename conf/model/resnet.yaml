# @package _global_
# A small ResNet. model.hidden counts the channels of its first stage.
model:
  name: resnet
  activation: relu
train:
  loss: auto
search:
  bounds: rules
  max_hidden: 64
  default_hidden: 16
