defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: caputo_adam
rule: adam
alpha: 2/9
