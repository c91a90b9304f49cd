# @package _global_
# The Bayesian paper's 1,000 rounds of 50 steps, interpreted as trajectories.
defaults:
  - override /optimizer: hmc

optimizer:
  leapfrog_steps: 50
  noise: gaussian
train:
  epochs: 1000
