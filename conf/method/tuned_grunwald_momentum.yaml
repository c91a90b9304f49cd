# @package _global_
defaults:
  - override /optimizer: grunwald

label: Grünwald + momentum
side: contender
optimizer:
  order: auto
  momentum: 0.9
