# @package _global_
defaults:
  - override /optimizer: caputo_adam

label: Caputo Adam
side: contender
optimizer:
  alpha: auto
