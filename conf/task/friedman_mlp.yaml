# @package _global_
# An MLP on Friedman's first regression problem.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.friedman_mlp.create_task
