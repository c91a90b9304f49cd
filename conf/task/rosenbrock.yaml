# @package _global_
# Rosenbrock's test function.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.analytic_functions.create_rosenbrock_task
