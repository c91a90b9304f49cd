"""Benchmarks. Run one as `python -m scripts.benchmarks.NAME`; without a name, the main CPU rows are run.

training    a step and a whole process, against JAX and PyTorch, on the CPU or a GPU
modules     tasks and other modules, against a plain loop in one process for each core
gpu_modules populations of ResNets, CNNs and transformers on a GPU, against JAX and PyTorch loops
commands    whole commands, with an empty and a warm cache
cores       how training scales with the number of cores
optimizers  one step of the `torch.optim` classes
sweep       Hydra sweeps: overhead, scale, and kills
tables      users' tables, against scikit-learn and at a million rows
search      the width search, against Optuna and random search
calibration error rates, power and coverage of the verdicts, in simulated studies
planted     verdict frequencies in real comparisons with a known ground truth
pooled_width how well the pooled widths of disjoint sets of seeds agree
tuning      multi-fidelity tuning, against training every candidate in full
regression  the standard table of Bayesian regression
bayes       the Bayesian trainers, against laplace-torch, Pyro and NumPyro
"""
