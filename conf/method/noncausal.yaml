# @package _global_
defaults:
  - override /optimizer: noncausal

side: contender
