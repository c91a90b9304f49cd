# @package _global_
# Three baselines and every fractional family. In each seed, each tunes its learning rate and order on the
# validation set. Choose the data with dataset= and the width with model.hidden=, and add a contender with optimizer=.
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
      method: sgd,sgd_nesterov,adamw,tuned_causal,tuned_anticausal,tuned_noncausal,tuned_zero_terminal,tuned_previous_terminal,tuned_lagged_terminal,tuned_moving_order,tuned_grunwald,tuned_grunwald_full,tuned_grunwald_momentum,tuned_noncausal_momentum,tuned_caputo_adam
