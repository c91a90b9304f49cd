# @package _global_
defaults:
  - override /optimizer: caputo_adam

side: contender
