# @package _global_
defaults:
  - override /optimizer: grunwald

label: Grünwald (short)
side: contender
optimizer:
  order: auto
