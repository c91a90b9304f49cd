# @package _global_
defaults:
  - override /optimizer: grunwald

label: Grünwald (full)
side: contender
optimizer:
  order: auto
  memory: full
