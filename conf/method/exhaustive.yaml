# @package _global_
defaults:
  - override /search: exhaustive
