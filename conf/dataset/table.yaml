# @package _global_
# Your own table file: see docs/tables.md.
defaults:
  - /schema/TableSpec@_global_.dataset
  - _self_

# These depend on the number of samples: see fracbp/config/defaults.py.
model:
  activation: ${recipe:model.activation}
  bins: ${recipe:model.bins}
  depth: ${recipe:model.depth}
train:
  epochs: ${recipe:train.epochs}
  batch_size: ${recipe:train.batch_size}
  adjust_batch_size: ${recipe:train.adjust_batch_size}
  patience: ${recipe:train.patience}
  averaging: ${recipe:train.averaging}
  warmup: ${recipe:train.warmup}
  schedule: ${recipe:train.schedule}
search:
  bounds: ${recipe:search.bounds}
  max_hidden: ${recipe:search.max_hidden}
  default_hidden: ${recipe:search.default_hidden}
  rate_step: ${recipe:search.rate_step}
  rate_margin: ${recipe:search.rate_margin}
  resolution: ${recipe:search.resolution}
  tolerance: ${recipe:search.tolerance}
  repeats: ${recipe:search.repeats}
