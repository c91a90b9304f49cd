# Your own rule or torch.optim class: optimizer._target_=mine.MyRule +optimizer.momentum=0.5
defaults:
  - /schema/CustomOptimizer@_here_
