"""Oracles in float64: the presets as NumPy loops, and a plain loop over any rule."""

import math

import numpy as np
import torch

from fracbp.rules import Step
from fracbp.rules.fields import get_hyperparameters, replace_rule_fields


def compute_multiplier(w, previous_weights, least, greatest, options):
    alpha, terminal = options["alpha"], options.get("terminal", "range")
    eps = options.get("eps")
    if eps is None:
        eps = 0.0 if terminal == "range" else 1e-8 if alpha <= 1 else 1e-2

    def phi(distance):
        return (distance + eps) ** (1 - alpha) / math.gamma(2 - alpha)

    if terminal == "zero":
        return phi(np.abs(w))
    if terminal == "previous":
        return 1.0 if previous_weights is None else phi(np.abs(w - previous_weights))
    if least == greatest:
        return 1.0
    direction = options.get("direction", "noncausal")
    if direction == "causal":
        return phi(w - least)
    if direction == "anticausal":
        return phi(greatest - w)
    blends = {"unit_gain": 1 / (2 * math.sin(alpha * math.pi / 2)), "sum": 1, "mean": 1 / 2}
    return blends[options.get("blend", "unit_gain")] * (phi(w - least) + phi(greatest - w))


def apply_sgd(w, d, buffers, options):
    d = d + options.get("weight_decay", 0) * w
    momentum = options.get("momentum", 0)
    if not momentum:
        return w - options["lr"] * d
    buffers["b"] = momentum * buffers.get("b", 0) + d
    return w - options["lr"] * (d + momentum * buffers["b"] if options.get("nesterov") else buffers["b"])


def apply_adam(w, d, buffers, options):
    beta1, beta2 = options.get("betas", (0.9, 0.999))
    if options.get("decoupled_weight_decay"):
        w = w * (1 - options["lr"] * options.get("weight_decay", 0))
    else:
        d = d + options.get("weight_decay", 0) * w
    t = buffers["t"] = buffers.get("t", 0) + 1
    m = buffers["m"] = beta1 * buffers.get("m", 0) + (1 - beta1) * d
    v = buffers["v"] = beta2 * buffers.get("v", 0) + (1 - beta2) * d**2
    denominator = np.sqrt(v / (1 - beta2**t)) + options.get("adam_eps", 1e-8)
    return w - options["lr"] * m / (1 - beta1**t) / denominator


class Oracle:
    """`options` is one dict for all weights, or a list of one for each."""

    def __init__(self, weights, options):
        self.weights, self.options, self.buffers = [], [], []
        for index, weight in enumerate(weights):
            self.add(weight, options[index] if isinstance(options, list) else options)

    def add(self, weight, options):
        self.weights.append(weight.detach().double().cpu().numpy().copy())
        self.options.append(options)
        self.buffers.append({})

    def step(self, grads):
        all_weights = np.concatenate([w.ravel() for w in self.weights])
        for index, grad in enumerate(grads):
            if grad is not None:
                w, buffers, options = self.weights[index], self.buffers[index], self.options[index]
                g = grad.double().cpu().numpy().copy()
                self.weights[index] = self.compute_next_weights(
                    w, g, buffers, options, all_weights.min(), all_weights.max()
                )


class PresetOracle(Oracle):
    """The presets' formulas, sharing no code with fracbp."""

    def __init__(self, name, weights, options):
        super().__init__(weights, options)
        self.update = {"CaputoSGD": apply_sgd, "CaputoAdam": apply_adam}[name]

    def compute_next_weights(self, w, g, buffers, options, least, greatest):
        s = compute_multiplier(w, buffers.get("previous_weights"), least, greatest, options)
        if options["lr"] != 0:
            buffers["previous_weights"] = w
        return self.update(w, g * s * (-1 if options.get("maximize") else 1), buffers, options)


class RuleOracle(Oracle):
    """Calls the rule and modifies nothing in place, so that aliasing cannot affect it."""

    def __init__(self, rule, total, weights, options):
        super().__init__(weights, options)
        self.rule, self.total = rule, total

    def compute_next_weights(self, w, g, buffers, options, least, greatest):
        rule = replace_rule_fields(
            self.rule, {name: options[name] for name in get_hyperparameters(self.rule)}
        )
        w, g, least, greatest = map(torch.tensor, (w, g, least, greatest))
        state = buffers.get("state") or rule.init(w)
        buffers["count"] = buffers.get("count", 0) + 1
        step = Step(w.new_tensor(buffers["count"]), self.total, lambda: least, lambda: greatest)
        direction, buffers["state"] = rule.update(g, w, dict(state), step)
        if options["lr"] == 0:
            buffers["state"] |= {name: state[name] for name in state if "previous" in name}
        return (w - options["lr"] * direction).numpy()
