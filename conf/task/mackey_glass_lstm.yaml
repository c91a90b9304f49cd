# @package _global_
# An LSTM that forecasts the Mackey-Glass series.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.mackey_glass_lstm.create_task
