# @package _global_
# Beale's test function.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.analytic_functions.create_beale_task
