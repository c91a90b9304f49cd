# @package _global_
# The default for your own data. It depends on their type and size: see fracbp/config/defaults.py.
defaults:
  - /schema/GradientSpec@_global_.optimizer
  - _self_

optimizer:
  name: ${recipe:optimizer.name}
  rule: ${recipe:optimizer.rule}
  alpha: 2/9
  lr: ${recipe:optimizer.lr}
  weight_decay: ${recipe:optimizer.weight_decay}
search:
  budget: ${recipe:search.budget}
  architecture: ${recipe:search.architecture}
