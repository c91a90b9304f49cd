dataset:
  name: boston
  test: null
  validation: null
  drop: []
  root: null
model:
  hidden: null
  depth: 1
  activation: sigmoid
optimizer:
  name: noncausal
  rule: sgd
  lr: 0.08
  alpha: 2/9
  direction: noncausal
  blend: unit_gain
  terminal: range
  eps: null
  momentum: null
  weight_decay: 0.0
train:
  epochs: 20
  batch_size: full
  loss: squared
  warmup: 0
  patience: 0
  averaging: 0.0
  precision: highest
  dtype: float32
search:
  name: trisection
  low: 2
  high: 7
  bounds: rules
  rule: bracket
  repeats: 2
  rate_step: 2
  rate_margin: 0.0
  resolution: 0.2
  max_hidden: 512
  tolerance: 1.0
  widen_low: 0
  widen_high: 0
  default_hidden: 10
seed: 0
repeats: 1
device: cpu
save_model: true
report: false
