# @package _global_
# In experiment=compare and fair_comparison, the optimizer that the command gives.
side: contender
