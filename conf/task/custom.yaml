# @package _global_
# Your own fracbp.Task, or a function that returns one: task._target_=mine.make_task. See docs/tasks.md.
defaults:
  - /schema/CustomTask@_global_.task
  - _self_

# These come from the task's `settings`, or else from its size: see fracbp/config/defaults.py.
model:
  name: task
  hidden: ${recipe:model.hidden}
train:
  epochs: ${recipe:train.epochs}
  batch_size: ${recipe:train.batch_size}
  adjust_batch_size: ${recipe:train.adjust_batch_size}
  warmup: ${recipe:train.warmup}
  schedule: ${recipe:train.schedule}
  patience: ${recipe:train.patience}
  averaging: ${recipe:train.averaging}
  precision: ${recipe:train.precision}
  dtype: ${recipe:train.dtype}
  max_grad_norm: ${recipe:train.max_grad_norm}
  param_groups: ${recipe:train.param_groups}
search:
  repeats: ${recipe:search.repeats}
  budget: ${recipe:search.budget}
  rate_step: ${recipe:search.rate_step}
  max_hidden: ${recipe:search.max_hidden}
  default_hidden: ${recipe:search.default_hidden}
  resolution: ${recipe:search.resolution}
  tolerance: ${recipe:search.tolerance}
