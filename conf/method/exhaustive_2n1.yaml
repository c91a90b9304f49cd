# @package _global_
defaults:
  - override /search: exhaustive

search:
  bounds: 2n+1
