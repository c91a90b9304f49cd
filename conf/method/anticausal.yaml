# @package _global_
defaults:
  - override /optimizer: anticausal

side: contender
