defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: grunwald
alpha: 1
order: -0.5
memory: 10
