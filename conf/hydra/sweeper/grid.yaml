_target_: hydra_plugins.fracbp_plugins.plugins.GridSweeper
params: {}
