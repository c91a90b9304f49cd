hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: sweep
    subdir: ${job_name:}
  launcher:
    _target_: hydra_plugins.fracbp_plugins.plugins.PackingLauncher
  sweeper:
    _target_: hydra_plugins.fracbp_plugins.plugins.GridSweeper
    params: {}
  help:
    app_name: fracbp
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: "fracbp: fractional-order back-propagation, with a search for the hidden
      width.\n\n  fracbp                                       Boston, non-causal,
      trisection\n  fracbp dataset=wine repeats=10\n  fracbp dataset=mnist optimizer.alpha=2/9
      optimizer.lr=3 model.hidden=150\n  fracbp -m optimizer=causal,noncausal optimizer.alpha=2/9,8/9,1
      search=none\n  fracbp hydra.run.dir=FOLDER                  choose the folder;
      hydra.sweep.dir with -m\n\n== Groups: choose with group=option ==\n$APP_CONFIG_GROUPS\n==
      Settings: change with key=value; null leaves it to fracbp ==\n$CONFIG\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=sweep
    - hydra.mode=MULTIRUN
    task:
    - optimizer=sgd,noncausal
    - search=none
    - optimizer.lr=0.08
    - train.epochs=20
    - report=false
    - device=cpu
  job:
    name: main
    chdir: null
    override_dirname: device=cpu,optimizer.lr=0.08,optimizer=sgd,noncausal,report=false,search=none,train.epochs=20
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /project/fracbp/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      method: null
      experiment: null
      dataset: boston
      search: none
      train: default
      model: mlp
      optimizer: noncausal
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: fracbp
      hydra/sweeper: grid
      hydra/launcher: packing
      hydra/output: default
  verbose: false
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
  name: none
  low: null
  high: null
  bounds: rules
  rule: bracket
  repeats: 5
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
