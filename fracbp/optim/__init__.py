"""`torch.optim` optimizers: `RuleOptimizer` for any rule, and the presets `CaputoSGD` and `CaputoAdam`."""

from fracbp.optim.optimizer import RuleOptimizer
from fracbp.optim.presets import CaputoAdam, CaputoSGD

__all__ = ["CaputoAdam", "CaputoSGD", "RuleOptimizer"]
