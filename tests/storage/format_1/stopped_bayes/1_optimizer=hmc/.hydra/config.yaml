dataset:
  name: surface
  test: null
  validation: null
  drop: []
  root: null
  c3: 1.6970562748477138
  grid: 5
  test_grid: 5
model:
  hidden: null
  depth: 1
  activation: tanh
optimizer:
  name: hmc
  relevance: false
  noise: auto
  chains: 4
  leapfrog_steps: 50
  burn_in: 0.3
  draws: 250
  target_acceptance: 0.85
  persistence: 0.9
train:
  epochs: 12
  batch_size: full
  loss: auto
  warmup: 0
  patience: 0
  averaging: 0.0
  precision: highest
  dtype: float32
search:
  name: trisection
  low: 2
  high: 4
  bounds: rules
  rule: bracket
  repeats: 1
  rate_step: 2
  rate_margin: 0.0
  resolution: 0.2
  max_hidden: 512
  tolerance: 1.0
  widen_low: 0
  widen_high: 0
  default_hidden: 50
seed: 0
repeats: 1
device: cpu
save_model: true
report: false
