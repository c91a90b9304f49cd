# @package _global_
# Seven small tasks that need no download. See docs/tasks.md.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: noisy_quadratic,friedman_mlp,signal_cnn,mackey_glass_lstm,poisson_pinn,markov_transformer,blob_autoencoder
