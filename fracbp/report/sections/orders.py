"""Sweeps over the fractional order: the figures, tables and claims of Huang & Wang."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from fracbp.config.model import Width
from fracbp.config.optimizer import DIRECTIONS
from fracbp.report import comparison, labels
from fracbp.report.blocks import Block, Cell, Claim, Claims, Plot, ResultTable, Section
from fracbp.report.formatting import format_order, format_value, get_layer_widths
from fracbp.report.plots import comparisons
from fracbp.report.plots.comparisons import HeatMap, LinePanel
from fracbp.report.records import Archive, Run
from fracbp.report.sections import common
from fracbp.report.statistics import ClaimStatus, Metric, Scores, can_select_best, find_most_selected

CAUSAL, ANTICAUSAL = "causal", "anti-causal"
_SWEPT_KEYS = {"model.hidden", *(f"optimizer.{key}" for key in ("name", "direction", "blend", "alpha", "lr"))}
_TITLE = "Orders and directions"
_ERROR_BAR_NOTE = "Means over seeds, with bars of one standard error."
_PAPER_WIDTH_AND_LR = (100, 4.0)
_MAX_HEAT_MAP_ROWS = 40


@dataclass(frozen=True)
class Point:
    """One configuration of the sweep."""

    model: str  # the direction, with its blend
    alpha: str  # like 2/9
    hidden: Width | None
    lr: float | str
    width: str = field(default="", compare=False)  # `hidden`, formatted; empty if the model has none

    @property
    def lr_text(self) -> str:
        return "tuned learning rate" if self.lr == "auto" else f"learning rate {format_value(self.lr)}"

    @property
    def width_and_lr(self) -> str:
        return ", ".join(filter(None, [self.width, self.lr_text]))

    def __str__(self) -> str:
        return f"α = {self.alpha}, {self.width_and_lr}"


class OrderSweep:
    """The runs of a sweep, indexed by direction, order, width and learning rate."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.points = {run: _create_point(run) for run in runs}
        self._indices: dict[tuple[str, ...], dict[tuple[Any, ...], list[Run]]] = {}
        self.models = list(dict.fromkeys(point.model for point in self.points.values()))
        self.widths = sorted({point.hidden for point in self.points.values()}, key=get_layer_widths)
        lrs = {point.lr for point in self.points.values()}
        self.lrs = sorted(lrs, key=lambda lr: 0 if lr == "auto" else lr)
        self.orders = dict(sorted((r.settings["optimizer.alpha"], p.alpha) for r, p in self.points.items()))

    def find_runs(self, fractional: bool | None = None, **filters: Any) -> list[Run]:
        """Return the runs whose `Point` matches `filters` and, unless it is None, `fractional`."""
        if (keys := tuple(filters)) not in self._indices:
            self._indices[keys] = labels.group_runs(
                self.points, lambda run: tuple(getattr(self.points[run], key) for key in keys)
            )
        runs = self._indices[keys].get(tuple(filters.values()), [])
        return [run for run in runs if fractional in (None, labels.is_fractional(run))]

    def get_line(self, **filters: Any) -> dict[float, Run]:
        return {run.settings["optimizer.alpha"]: run for run in self.find_runs(**filters)}


def _create_point(run: Run) -> Point:
    settings = run.settings
    alpha = format_order(settings["optimizer.alpha"])
    hidden = settings.get("model.hidden")
    width = labels.format_width(run, format_value(hidden)) if hidden else "searched width" * run.has_width
    return Point(labels.get_optimizer_name(run), alpha, hidden, settings.get("optimizer.lr", "auto"), width)


def evaluate_order_claims(sweep: OrderSweep, noncausal: str, metric: Metric, is_mnist: bool) -> list[Claim]:
    """Test the six claims of Huang & Wang, with `noncausal` as the interpretation of "non-causal"."""
    models = (CAUSAL, ANTICAUSAL, noncausal)
    pairs = {}
    for model in models:
        runs, plain = sweep.find_runs(True, model=model), sweep.find_runs(False, model=model)
        name = f"{model}, mostly α = {_find_best_order(sweep, runs, metric)}"
        pairs[name] = metric.select_scores(runs), metric.select_scores(plain)
    claims = [
        _check_order_one(sweep, noncausal, metric),
        common.check_all_better("2. In each direction, some fractional order beats α = 1.", metric, pairs),
        _check_best_overall(sweep, models, metric),
    ]
    if is_mnist:
        one_sided = [Point(model, "8/9", 100, 4.0, "100 units") for model in (CAUSAL, ANTICAUSAL)]
        two_sided = [Point(noncausal, "2/9", 150, 3.0, "150 units")]
        claims += [
            _check_best_at("4a. Causal and anti-causal do best", sweep, one_sided, metric),
            _check_lr_trend(sweep, metric),
            _check_best_at("5a. Non-causal does best", sweep, two_sided, metric),
            _check_worst_order(sweep, noncausal, metric),
            _check_beats_backprop(sweep, noncausal, metric),
        ]
    return claims


def _find_best_order(sweep: OrderSweep, runs: Sequence[Run], metric: Metric) -> str:
    return sweep.points[find_most_selected(runs, criterion=metric.criterion)[0]].alpha if runs else "?"


def _check_order_one(sweep: OrderSweep, noncausal: str, metric: Metric) -> Claim:
    def get_scores(model: str, lr: float | str) -> Scores:
        return metric.average_scores(sweep.find_runs(False, model=model, lr=lr))

    pairs = {
        f"learning rate {format_value(lr)}, over {other}": (get_scores(noncausal, lr), get_scores(other, lr))
        for lr in sweep.lrs
        for other in (CAUSAL, ANTICAUSAL)
    }
    text = "1. At α = 1, non-causal beats causal and anti-causal at every learning rate."
    claim = common.check_all_better(text, metric, pairs)
    gains = [gain for pair in pairs.values() if (gain := metric.estimate_gain(*pair)).n]
    if sweep.find_runs(model=noncausal)[0].settings.get("optimizer.blend") == "sum":
        return replace(
            claim, evidence=[*claim.evidence, "under this blend, α = 1 is SGD at twice the learning rate"]
        )
    # A saturated network can amplify rounding errors, which do not refute an identity.
    status = ClaimStatus.FAILS if any(gain.n > 1 for gain in gains) else ClaimStatus.UNDECIDED
    max_gap = max((abs(gain.mean) for gain in gains), default=math.nan)
    gap = format(max_gap, metric.format_spec)
    evidence = f"under this blend all three are plain SGD at α = 1; they differ by {gap}"
    return Claim(claim.text, status, [f"{evidence}{metric.unit} at most"] if gains else claim.evidence)


def _check_best_overall(sweep: OrderSweep, models: Sequence[str], metric: Metric) -> Claim:
    *one_sided, noncausal = models
    best = metric.select_scores(sweep.find_runs(True, model=noncausal))
    others = {f"fractional {model}": sweep.find_runs(True, model=model) for model in one_sided}
    others |= {f"{model} at α = 1": sweep.find_runs(False, model=model) for model in models}
    pairs = {f"over {name}": (best, metric.select_scores(runs)) for name, runs in others.items()}
    return common.check_all_better("3. Fractional non-causal is the best model of all.", metric, pairs)


def _check_best_at(prefix: str, sweep: OrderSweep, points: Sequence[Point], metric: Metric) -> Claim:
    """Test that `points` have the best test score. The alternative is selected without the test set."""
    pairs, notes, is_best = {}, [], True
    for point in points:
        runs = sweep.find_runs(model=point.model)
        claimed = [run for run in runs if sweep.points[run] == point]
        rest = [run for run in runs if run not in claimed]
        name = f"{point.model} there, over its best other configuration"
        pairs[name] = metric.select_scores(claimed), metric.select_scores(rest)
        top = max(runs, key=lambda run: metric.sign * metric.compute_mean(run))
        scores = {run: metric.format_score(metric.compute_mean(run)) for run in [top, *claimed]}
        is_best &= top in claimed
        suffix = "".join(f", against {scores[run]} there" for run in claimed)
        notes.append(f"best test score of {point.model}: {sweep.points[top]}, {scores[top]}{suffix}")
    text = f"{prefix} at {points[0]} (a claim about the best test score)."
    claim = common.check_all_better(text, metric, pairs, *notes)
    if claim.status == ClaimStatus.HOLDS and not is_best:
        return replace(claim, status=ClaimStatus.UNDECIDED)
    return claim


def _check_lr_trend(sweep: OrderSweep, metric: Metric) -> Claim:
    def get_scores(lr: float | str) -> Scores:
        return metric.average_scores(sweep.find_runs(True, model=CAUSAL, hidden=100, lr=lr))

    pairs = {
        f"learning rate {format_value(high)} over {format_value(low)}": (get_scores(high), get_scores(low))
        for low, high in pairwise(sweep.lrs)
    }
    note = "means over the fractional orders, at 100 units" if pairs else "this sweep has one learning rate"
    return common.check_all_better("4b. Causal improves with the learning rate.", metric, pairs, note)


def _check_worst_order(sweep: OrderSweep, noncausal: str, metric: Metric) -> Claim:
    def get_scores(alpha: str) -> Scores:
        return metric.average_scores(sweep.find_runs(model=noncausal, alpha=alpha))

    others = [alpha for alpha in sweep.orders.values() if alpha not in ("8/9", "1")]
    pairs = {f"α = {alpha} over 8/9": (get_scores(alpha), get_scores("8/9")) for alpha in others}
    note = "means over widths and learning rates, among the fractional orders"
    return common.check_all_better("5b. Non-causal does worst at α = 8/9.", metric, pairs, note)


def _check_beats_backprop(sweep: OrderSweep, noncausal: str, metric: Metric) -> Claim:
    def get_scores(model: str, alpha: str = "8/9") -> Scores:
        return metric.select_scores(sweep.find_runs(model=model, alpha=alpha, hidden=100, lr=4.0))

    plain = get_scores(CAUSAL, "1")
    pairs = {f"{m} over plain BP": (get_scores(m), plain) for m in (CAUSAL, ANTICAUSAL, noncausal)}
    pairs |= {f"{noncausal} over {m}": (get_scores(noncausal), get_scores(m)) for m in (CAUSAL, ANTICAUSAL)}
    text = "6. At α = 8/9, 100 units, learning rate 4, all three beat plain BP, non-causal most."
    return common.check_all_better(text, metric, pairs)


def build_order_section(runs: Sequence[Run], metric: Metric, archive: Archive) -> Section | None:
    if not all(run.settings["optimizer.name"] in DIRECTIONS and run.alpha for run in runs):
        return None
    if all(labels.split_by_side(runs)) and labels.has_declared_sides(runs):
        return None
    sweep = OrderSweep(runs)
    swept = any(len(sweep.get_line(model=model)) > 1 for model in sweep.models)
    has_duplicates = len(set(sweep.points.values())) < len(runs)
    if not swept or set(labels.find_varying_keys(runs)) - _SWEPT_KEYS or has_duplicates:
        return None
    fractional, plain = sweep.find_runs(True), sweep.find_runs(False)
    has_claims = bool(plain) and {CAUSAL, ANTICAUSAL} < set(sweep.models)
    basis = "validation data"
    if not can_select_best(runs):
        if not has_claims:
            return _build_section_without_selection(sweep, metric)
        # The paper's protocol has no validation set, so its claims are tested on the training error.
        key, basis = f"train_{runs[0].metric_set.training_objective.name}", "training data"
        metric = replace(metric, criterion=lambda seed: seed.metrics.get(key))
    best = find_most_selected(fractional, criterion=metric.criterion)[0]
    blocks: list[Block] = []
    summary = finding = f"the {basis} favour {sweep.points[best].model} at {sweep.points[best]}"
    if plain:
        if comparison.find_config_mismatches(runs):
            return None
        gain, outcome = comparison.compare_runs(fractional, plain, metric)
        shared = "at shared learning rates, " * ("auto" not in sweep.lrs)
        summary = f"{shared}the best fractional order {labels.get_outcome_verb(outcome)} α = 1"
        finding = f"{summary}: {metric.describe_gain(gain)}"
        row = ["the best fractional order", "α = 1", *common.get_difference_cells(gain, outcome, metric)]
        columns = {"contender": "", "baseline": "", **common.get_difference_columns(metric)}
        caption = f"The paired {common.get_difference_label(metric)}."
        blocks.append(ResultTable("gain", caption, columns, [row]))
    if "auto" not in sweep.lrs:
        blocks.append(
            "All orders share the same learning rates. An order also rescales the step, so a difference may "
            "be due to a better learning rate or a warm-up: experiment=fair_comparison controls for both."
        )
    noncausal_models = [model for model in sweep.models if model.startswith("non-causal")]
    if has_claims:
        is_mnist = runs[0].settings["dataset.name"] == "mnist" and not metric.is_task
        for model in noncausal_models:
            blend = sweep.find_runs(model=model)[0].settings.get("optimizer.blend")
            claims = evaluate_order_claims(sweep, model, metric, is_mnist)
            caption = (
                f"Huang & Wang’s claims, with blend={blend}: {common.format_claim_counts(claims)}. "
                f"Numbers are differences in {metric.label}; configurations are selected on {basis}."
            )
            blocks.append(Claims(f"claims_{blend}", caption, claims))
            if model == noncausal_models[0] and gain.n > 1:
                finding += f"; of the paper’s claims, {common.format_claim_counts(claims)}"

    hidden, lr = sweep.points[best].hidden, sweep.points[best].lr
    if plain and sweep.find_runs(hidden=_PAPER_WIDTH_AND_LR[0], lr=_PAPER_WIDTH_AND_LR[1]):
        hidden, lr = _PAPER_WIDTH_AND_LR
    first_plot, *plots = _build_plots(sweep, metric, hidden, lr)
    blocks = [first_plot, *blocks, *plots, _build_order_table(sweep, metric, hidden, lr)]
    blocks.append(_build_best_table(sweep, metric, basis))
    groups = [sweep.find_runs(True, model=m) or sweep.find_runs(model=m) for m in sweep.models]
    best_runs = [
        find_most_selected(group, criterion=metric.criterion)[0] for group in [*groups, plain] if group
    ]
    named = {f"{sweep.points[run].model}, {sweep.points[run]}": run for run in best_runs}
    blocks += common.build_curve_plots(named, metric, archive, " of the best configurations")
    return Section(_TITLE, finding, blocks, summary)


def _build_section_without_selection(sweep: OrderSweep, metric: Metric) -> Section:
    first = next(iter(sweep.points.values()))
    blocks = _build_plots(sweep, metric, first.hidden, first.lr)
    blocks.append(_build_order_table(sweep, metric, first.hidden, first.lr))
    return Section(_TITLE, "no validation set selects the best order: set dataset.validation=0.2", blocks)


def _build_plots(sweep: OrderSweep, metric: Metric, hidden: Width | None, lr: float | str) -> list[Block]:
    def build_plot(name: str, caption: str, content: list[LinePanel]) -> Plot:
        content = [LinePanel(p.title, p.metric, {k: v for k, v in p.lines.items() if v}) for p in content]
        ticks = sweep.orders if len(sweep.orders) <= 12 else None
        draw = partial(comparisons.plot_lines, content=content, xlabel="order α", ticks=ticks)
        return Plot(name, f"The {metric.title} against the order, {caption}. {_ERROR_BAR_NOTE}", draw)

    def build_plot_by(name: str, lines: dict[str, dict], condition: str) -> Plot:
        visible = dict(list(lines.items())[: common.MAX_LINES])
        content = [
            LinePanel(m, metric, {key: sweep.get_line(model=m, **query) for key, query in visible.items()})
            for m in sweep.models
        ]
        subject = "learning rate" if name == "rate" else name
        suffix = f" (the first {len(visible)} of {len(lines)})" * (len(visible) < len(lines))
        return build_plot(
            f"order_by_{name}", f"by {subject}{suffix}" + f", at {condition}" * bool(condition), content
        )

    config = sweep.points[sweep.find_runs(hidden=hidden, lr=lr)[0]]
    config_text, width_text, lr_text = config.width_and_lr, config.width, config.lr_text
    directions = {model: sweep.get_line(model=model, hidden=hidden, lr=lr) for model in sweep.models}
    panels = [LinePanel("", m, directions) for m in metric.pair_with_train()]
    blocks: list[Block] = [build_plot("order_by_direction", f"by direction, at {config_text}", panels)]
    if len(sweep.lrs) > 1:
        by_lr = {f"learning rate {format_value(r)}": {"hidden": hidden, "lr": r} for r in sweep.lrs}
        blocks.append(build_plot_by("rate", by_lr, width_text))
    if len(sweep.widths) > 1:
        width_labels = {point.hidden: point.width for point in sweep.points.values()}
        by_width = {width_labels[w]: {"hidden": w, "lr": lr} for w in sweep.widths}
        blocks.append(build_plot_by("width", by_width, lr_text))
    points = {point.width_and_lr: point for point in sweep.points.values()}
    if 2 < len(points) <= _MAX_HEAT_MAP_ROWS and len(sweep.orders) <= 12:
        content = [_create_heat_map(sweep, model, list(points)) for model in sweep.models]
        draw = partial(comparisons.plot_heat_maps, content=content, metric=metric, best=None)
        blocks.append(Plot("heat_maps", f"Every configuration’s mean {metric.label}.", draw))
    return blocks


def _create_heat_map(sweep: OrderSweep, model: str, rows: list[str]) -> HeatMap:
    columns = list(sweep.orders.values())
    cells = {
        (rows.index(point.width_and_lr), columns.index(point.alpha)): [run]
        for run, point in sweep.points.items()
        if point.model == model
    }
    return HeatMap(model, "order α", "", columns, [row.replace("learning rate", "lr") for row in rows], cells)


def _build_order_table(sweep: OrderSweep, metric: Metric, hidden: Width | None, lr: float | str) -> Block:
    metrics = metric.pair_with_train()
    by_order: list[list[Cell]] = []
    for model in sweep.models:
        line = sweep.get_line(model=model, hidden=hidden, lr=lr)
        for m in metrics:
            means = (m.compute_mean(line[a]) if a in line else None for a in sweep.orders)
            by_order.append([model, m.axis_label, *means])
    config_text = sweep.points[sweep.find_runs(hidden=hidden, lr=lr)[0]].width_and_lr
    headings = (alpha if i else f"α = {alpha}" for i, alpha in enumerate(sweep.orders.values()))
    order_columns = {"direction": "", "metric": ""} | dict.fromkeys(headings, metric.format_spec)
    return ResultTable("by_order", f"Means over seeds at {config_text}.", order_columns, by_order)


def _build_best_table(sweep: OrderSweep, metric: Metric, basis: str) -> Block:
    best: list[list[Cell]] = []
    for model in sweep.models:
        for fractional in (True, False):
            if runs := sweep.find_runs(fractional, model=model):
                run, votes = find_most_selected(runs, criterion=metric.criterion)
                cells = common.get_score_cells(metric.select_scores(runs))
                best.append([model, str(sweep.points[run]), votes, *cells, *common.count_failures(runs)])
    columns = {
        "direction": "",
        "most selected configuration": "",
        "seeds": "",
        **common.get_score_columns(metric),
    }
    caption = (
        f"Each direction’s best configuration{', fractional and at α = 1' * bool(sweep.find_runs(False))}: "
        "selected in each seed on "
        f"{basis}, then scored. "
        "Failures are counted over all of its configurations."
    )
    return ResultTable("best_orders", caption, columns | common.FAILED_COLUMNS, best)
