defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: sgd
alpha: 1
