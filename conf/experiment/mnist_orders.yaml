# @package _global_
# Huang & Wang's MNIST grid of 2,160 networks, and 720 more for the second interpretation of "non-causal".
defaults:
  - override /dataset: mnist
  - override /protocol: paper
  - override /search: none

repeats: 5
save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: causal,anticausal,noncausal,noncausal_sum
      side: "null" # each method is a contender, and at order 1 a baseline
      optimizer.alpha: 1/9,2/9,3/9,4/9,5/9,6/9,7/9,8/9,1
      model.hidden: 50,100,150,200
      optimizer.lr: 1.5,2,3,4
