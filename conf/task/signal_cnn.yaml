# @package _global_
# A 1-D CNN that classifies generated signals.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.signal_cnn.create_task
