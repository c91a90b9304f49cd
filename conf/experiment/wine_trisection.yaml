# @package _global_
# Wang, Xu, Li & Feng's search over 1 to 20 units. With one learning rate for all widths, the three searches
# see the same curve, and with no tolerance each returns the width with the lowest validation error.
defaults:
  - override /dataset: wine
  - override /protocol: paper
  - override /optimizer: sgd

optimizer:
  lr: 16 # what optimizer.lr=auto finds at most widths
search:
  low: 1
  high: 20
  tolerance: 0
repeats: 20
save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: published_rule,bracket_rule,exhaustive
