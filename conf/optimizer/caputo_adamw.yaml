defaults:
  - /schema/GradientSpec@_here_
  - _self_

name: caputo_adamw
rule: adamw
alpha: 2/9
weight_decay: 0.01
