# @package _global_
# Your optimizer against the three baselines: add optimizer=, and any of its settings.
defaults:
  - override /search: none

repeats: 10
save_model: false
twin: true
search:
  budget: 24 # for every method, however many hyperparameters it tunes
  tuner: ${since_revision:4,coordinate,quasi_random}
  step_fraction: ${since_revision:4,0.2,1}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: sgd,sgd_nesterov,adamw,own
