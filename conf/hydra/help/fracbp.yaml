defaults:
  - default

app_name: fracbp
template: |
  fracbp: fractional-order back-propagation, with a search for the hidden width.

    fracbp                                       Boston: tune the learning rate, search the width
    fracbp dataset=wine repeats=10
    fracbp dataset=mnist protocol=paper optimizer.lr=3 model.hidden=150
    fracbp -m optimizer=causal,noncausal optimizer.alpha=2/9,8/9,1 search=none
    fracbp task=mnist_lenet optimizer=adamw      a model, data and training settings
    fracbp experiment=compare suite=small optimizer=causal
    fracbp hydra.run.dir=PATH                    the output directory; hydra.sweep.dir with -m

  == Groups: choose with group=option ==
  $APP_CONFIG_GROUPS
  == Settings: change with key=value; null selects the default ==
  $CONFIG
