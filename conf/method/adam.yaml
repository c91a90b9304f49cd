# @package _global_
defaults:
  - override /optimizer: adam

side: baseline
