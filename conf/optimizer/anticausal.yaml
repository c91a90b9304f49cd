defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: anticausal
direction: anticausal
alpha: 8/9
