# @package _global_
# A physics-informed network for a 1-D Poisson equation.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.poisson_pinn.create_task
