# @package _global_
# A causal transformer on a second-order Markov chain.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.markov_transformer.create_task
