defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: rmsprop
rule: rmsprop
alpha: 1
