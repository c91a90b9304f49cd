# @package _global_
# Your own function (input_shape, outputs, hidden): model._target_=mine.create_cnn. See docs/python.md.
model:
  name: custom
train:
  loss: auto
search:
  bounds: rules
  max_hidden: 64
  default_hidden: 16
