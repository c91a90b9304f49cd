# @package _global_
defaults:
  - override /optimizer: adamw

label: AdamW
side: baseline
optimizer:
  weight_decay: auto
  momentum: ${since_revision:4,auto,null} # β₁
  beta2: ${since_revision:4,auto,null}
  adam_eps: ${since_revision:4,auto,null}
