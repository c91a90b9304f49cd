# @package _global_
# An ill-conditioned stochastic quadratic.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.noisy_quadratic.create_task
