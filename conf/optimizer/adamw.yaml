defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: adamw
rule: adamw
alpha: 1
weight_decay: 0.01
