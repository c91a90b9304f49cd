defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: adam
rule: adam
alpha: 1
