"""Support for an optimizer step under `torch.compile`. It is imported only during compilation."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from fracbp.kernels.updaters.tensor_groups import PLAIN_TENSOR_TYPES


def can_trace_groups(optimizer: Any) -> bool:
    """Return False on a GPU, where the compiler would reduce tensors one by one, or if it would recompile.

    The compiler makes a number symbolic after it has changed. Only `lr` can remain symbolic.
    """
    for group in optimizer.param_groups:
        for name in optimizer._option_names:
            values = group[name] if isinstance(group[name], tuple | list) else [group[name]]
            if not all(_is_constant(value) for value in values):
                return False
        if any(type(param) not in PLAIN_TENSOR_TYPES or param.is_cuda for param in group["params"]):
            return False
    return True


def _is_constant(value: Any) -> bool:
    """Return whether `value` is static. This adds a guard, so a change of `value` recompiles."""
    if isinstance(value, float | int):
        return has_static_value(value)
    return value is None or (isinstance(value, str) and value == str(value))


@torch.compiler.assume_constant_result
def can_trace_analyses(optimizer: Any) -> bool:
    """Return whether all rules are elementwise and branch-free. It holds until an option changes."""
    optimizer._update_analyses()
    return all(each.is_elementwise and not each.has_branches for each in optimizer._analyses.values())


@torch.compiler.disable
def step_outside_graph(optimizer: Any) -> None:
    optimizer._update_analyses()
    optimizer._step()
