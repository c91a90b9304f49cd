# @package _global_
# Huang & Wang's Boston grid: 13-10-1, learning rate 0.08, 1,000 iterations, the mean of five runs.
defaults:
  - override /dataset: boston
  - override /protocol: paper
  - override /search: none

model:
  hidden: 10
optimizer:
  lr: 0.08
repeats: 5
save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: causal,anticausal,noncausal,noncausal_sum
      side: "null" # each method is a contender, and at order 1 a baseline
      optimizer.alpha: 1/9,2/9,3/9,4/9,5/9,6/9,7/9,8/9,1
