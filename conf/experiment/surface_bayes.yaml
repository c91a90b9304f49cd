# @package _global_
# Zeng & Ran's surface: 25 samples and 12 units. 500 steps of BP against optimizer=evidence, and
# against HMC.
defaults:
  - override /dataset: surface
  - override /protocol: paper
  - override /search: none

model:
  hidden: 12
  depth: 1
  activation: tanh
repeats: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.c3: 1.697,1.2 # the test function's own value, and the one that the paper prints
      method: plain_bp,evidence,paper_hmc
