# @package _global_
# Shen et al.'s interval against 1 … 2n+1, every width of both. Their own data set is unavailable.
defaults:
  - override /dataset: wine
  - override /protocol: paper
  - override /optimizer: sgd

optimizer:
  lr: 16 # what optimizer.lr=auto finds at most widths
search:
  tolerance: 0
repeats: 20
save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: exhaustive,exhaustive_2n1
