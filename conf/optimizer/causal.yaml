defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: causal
direction: causal
alpha: 8/9
