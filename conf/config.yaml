# Later entries take precedence: a data set has its own training settings, and a model, a task, a protocol or an
# optimizer may change them. Python reads these files too, without Hydra: see fracbp/config/loader.py.
defaults:
  - /schema/JobSpec@_here_
  - /schema/ModelSpec@model
  - _self_
  - train: default
  - search: trisection
  - dataset: boston
  - model: mlp
  - task: null
  - protocol: standard
  - optimizer: ${usual_optimizer:${dataset},noncausal}
  - suite: null
  - experiment: null
  - method: null
  - override hydra/launcher: packing
  - override hydra/sweeper: grid
  - override hydra/help: fracbp
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  activation: relu

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${hydra.run.dir}
    subdir: ${job_name:} # the job's number and what varies, like 07_optimizer=causal,alpha=2over9
  callbacks:
    fracbp: # gives any launcher frozen jobs, resuming, and the summary table
      _target_: fracbp.cli.launchers.AdaptLauncher
  output_subdir: null # fracbp writes .hydra/ itself, once it knows that the directory is free
