# @package _global_
defaults:
  - override /optimizer: causal

side: contender
