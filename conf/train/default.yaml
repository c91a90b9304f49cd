defaults:
  - /schema/TrainSpec@_here_
  - _self_

warmup: 0.05 # a fraction of all steps
schedule: cosine
revision: null # null selects the revision of an existing directory, or else the latest
