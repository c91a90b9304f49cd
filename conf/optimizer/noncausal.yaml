defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: noncausal
direction: noncausal
alpha: 2/9
