hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: stopped_bayes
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
  verbose: false
  overrides:
    hydra:
    - hydra.sweep.dir=stopped_bayes
    - hydra.mode=MULTIRUN
    task:
    - dataset=surface
    - dataset.test_grid=5
    - optimizer=evidence
    - search=trisection
    - ++model.hidden=null
    - search.low=2
    - search.high=4
    - search.repeats=1
    - train.epochs=12
    - report=False
    - device=cpu
  job:
    name: main
    chdir: null
    override_dirname: ++model.hidden=null,dataset.test_grid=5,dataset=surface,device=cpu,optimizer=evidence,report=False,search.high=4,search.low=2,search.repeats=1,search=trisection,train.epochs=12
    id: '0'
    num: 0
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
    output_dir: /project/stopped_bayes/0_optimizer=evidence
    choices:
      method: null
      experiment: null
      optimizer: evidence
      dataset: surface
      search: trisection
      train: default
      model: mlp
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: fracbp
      hydra/sweeper: grid
      hydra/launcher: packing
      hydra/output: default
