# @package _global_
defaults:
  - override /search: trisection
