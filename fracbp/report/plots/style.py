"""Styles and renders plots, in the Okabe–Ito palette with a marker for each colour.

A figure consists of panels. Each is a separate image with its own legend, narrow enough for a phone or a
journal page. A wide screen shows two side by side.
"""

import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import Formatter, LogLocator, NullLocator

from fracbp.report.formatting import format_number, number_duplicates

FONT = "DejaVu Sans"  # bundled with Matplotlib; covers Latin, Greek, Cyrillic, Arabic and Hebrew


def find_fallback_fonts(text: str) -> tuple[list[str], str]:
    """Return the installed fonts that `text` needs besides `FONT`, and the characters that no font has."""
    default_font = font_manager.get_font(font_manager.findfont(FONT))
    missing = _find_missing_glyphs({c for c in set(text) if not c.isascii()}, default_font)
    families = []
    # Matplotlib's own list of fonts is cached, and misses those that were installed since.
    for path in sorted(font_manager.findSystemFonts() if missing else [], key=_rank_font):
        if not missing:
            break
        try:
            font = FT2Font(path)
            if (rest := _find_missing_glyphs(missing, font)) != missing:
                if all(entry.fname != path for entry in font_manager.fontManager.ttflist):
                    font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = rest
        except (OSError, RuntimeError):  # a corrupt font, or a bitmap font
            continue
    return families, "".join(sorted(missing))


def _find_missing_glyphs(characters: set[str], font: FT2Font) -> set[str]:
    return {character for character in characters if not font.get_char_index(ord(character))}


def _rank_font(path: str) -> tuple[bool, bool, int, str]:
    name = path.lower()
    return "sans" not in name, "regular" not in name, len(name), name


def measure_text(text: str) -> float:
    """Return the width of `text` in Latin characters. A CJK character counts as 1.8."""
    return sum(1.8 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def wrap_text(text: str, max_length: int, max_lines: int = 2) -> str:
    """Wrap `text`, eliding the middle if it exceeds `max_lines`, since names often differ at the end."""
    if measure_text(text) <= max_length:
        return text
    width = int(max_length * len(text) / measure_text(text))
    lines = textwrap.wrap(text, width)
    if len(lines) > max_lines:
        [backwards, *_] = textwrap.wrap(text[::-1], width - 1)  # the last words that fit
        lines[max_lines - 1 :] = ["…" + backwards[::-1]]
    return "\n".join(lines)


def wrap_labels(labels: Iterable[str], max_length: int = 24, max_lines: int = 2) -> list[str]:
    """Wrap `labels`, and number those that become identical."""
    return number_duplicates([wrap_text(label, max_length, max_lines) for label in labels])


BLUE, VERMILION, GREEN, GREY, BLACK = "#0072B2", "#D55E00", "#009E73", "#8A9099", "#1F2430"
COLOURS = (BLUE, VERMILION, GREEN, "#CC79A7", "#E69F00", "#56B4E9", BLACK, GREY)
MARKERS = "osD^vPX*"
FAILURE_STYLE: dict[str, Any] = {"marker": "x", "color": BLACK, "linestyle": "", "markersize": 7, "zorder": 4}

PANEL_WIDTH = 4.6  # in inches
_LEGEND_WIDTH = 60  # in characters
_LINE_HEIGHT = 0.18  # in inches
_AUTOMATIC_LABEL = re.compile(
    r"(_(child|container)\d+|_nolegend_)?"
)  # what Matplotlib gives an artist without one
_OUTLIER_FACTOR = 20  # times the third quartile of the distances from the best value
_MIN_RELATIVE_RANGE = 0.1  # a value within this fraction of the best one is never an outlier

_STYLE: Any = {
    "font.size": 9.5,
    "font.sans-serif": [FONT, "Verdana", "Arial"],
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "text.color": BLACK,
    "axes.titley": 1.0,  # automatic title placement is slower than drawing the axes
    "axes.labelcolor": BLACK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8EAED",
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.color": BLACK,
    "ytick.color": BLACK,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
    "legend.borderaxespad": 0,
    "savefig.dpi": 150,
    "svg.fonttype": "none",
    "svg.hashsalt": "fracbp",
    "pdf.fonttype": 42,  # journals reject the default, Type 3
}
_METADATA: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass
class Drawing:
    """The panels of a figure. Every labelled artist appears in its panel's legend."""

    panels: list[Figure] = field(default_factory=list)

    def add_panel(self, title: str = "", height: float = 2.8) -> Axes:
        [axes] = self.add_stacked_axes([height], title)
        return axes

    def add_stacked_axes(self, heights: Sequence[float], title: str = "") -> list[Axes]:
        """Add one panel of vertically stacked axes that share their x axis."""
        figure = self.add_figure(title, sum(heights))
        stacked = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
        for axes in stacked:
            axes.locator_params(nbins=5)
            axes.xaxis.set_major_formatter(TickFormatter())
            axes.yaxis.set_major_formatter(TickFormatter())
        return list(stacked)

    def add_figure(self, title: str, height: float) -> Figure:
        figure = Figure((PANEL_WIDTH, height), label=title)
        FigureCanvasSVG(figure)
        self.panels.append(figure)
        return figure


@dataclass(frozen=True)
class RenderedPlot:
    panels: list[dict[str, bytes]]  # each panel's file contents, by format
    missing_glyphs: str = ""  # the characters that no installed font has


def render_plot(draw: Callable[[Drawing], None], formats: Sequence[str] = ("svg",)) -> RenderedPlot:
    """Render `draw` in `formats`. The bytes are reproducible, regardless of the user's rcParams."""
    panels = _render_panels(draw, formats, {})
    fonts, missing = find_fallback_fonts("".join(panel["svg"].decode() for panel in panels))
    if fonts and "pdf" in formats:  # for SVG, the browser selects the font
        # Type 42 embeds only TrueType, and fallback fonts are often OpenType.
        overrides = {"font.family": [FONT, *fonts, "sans-serif"], "pdf.fonttype": 3}
        panels = _render_panels(draw, formats, overrides)
    return RenderedPlot(panels, missing)


def _render_panels(
    draw: Callable[[Drawing], None], formats: Sequence[str], style: Any
) -> list[dict[str, bytes]]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | style)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `render_plot` reports them
        drawing = Drawing()
        draw(drawing)
        for figure in drawing.panels:
            _lay_out_panel(figure)
        return [{suffix: _serialize_figure(panel, suffix) for suffix in formats} for panel in drawing.panels]


def _serialize_figure(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=_METADATA[file_format])
    return file.getvalue()


def _lay_out_panel(figure: Figure) -> None:
    """Put the title and the legend above the axes, so that they cover no data."""
    # `get_legend_handles_labels` would omit a user's name that starts with an underscore.
    artists: list[Any] = [
        artist
        for axes in figure.axes
        for artist in (*axes.lines, *axes.collections, *axes.patches, *axes.containers)
    ]
    entries = {
        str(artist.get_label()): artist
        for artist in artists
        if not _AUTOMATIC_LABEL.fullmatch(str(artist.get_label() or ""))
    }
    labels = wrap_labels(entries, _LEGEND_WIDTH - 5)
    lengths = sorted((measure_text(label) + 6 for label in labels), reverse=True)
    columns = max(1, int(np.searchsorted(np.cumsum(lengths), _LEGEND_WIDTH, "right")))
    rows = -(-len(labels) // columns)
    title = wrap_text(str(figure.get_label()), _LEGEND_WIDTH - 12)
    title_height = _LINE_HEIGHT * len(title.splitlines())
    legend_height = _LINE_HEIGHT * (rows + sum(label.count("\n") for label in labels))

    axes_height = figure.get_figheight()
    height = axes_height + title_height + legend_height
    figure.tight_layout(pad=0.6)  # with `rect`, it would measure everything twice
    figure.set_layout_engine(None)  # otherwise savefig draws twice
    figure.set_figheight(height)
    margins, fraction = figure.subplotpars, axes_height / height
    figure.subplots_adjust(bottom=margins.bottom * fraction, top=margins.top * fraction)
    if title:
        figure.text(0.5, 1 - 0.02 / height, title, ha="center", va="top", weight="bold")
    if entries:
        top = (0.5, 1 - title_height / height)
        ncols = -(-len(labels) // rows)
        figure.legend(entries.values(), labels, loc="upper center", bbox_to_anchor=top, ncols=ncols)


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


class TickFormatter(Formatter):
    """Formats ticks by significant digits. On a linear axis, the tick at 0 may be −0 or 1e-17."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert isinstance(self.axis, Axis)
        low, high = self.axis.get_view_interval()
        is_zero = self.axis.get_scale() != "log" and abs(x) < 1e-10 * abs(high - low)
        return format_number(0.0 if is_zero else x, ".10g")


def set_log_scale(
    axes: Axes, axis_name: str, values: Sequence[float] | np.ndarray, min_ratio: float = 12
) -> None:
    """Use a log scale with fixed-point ticks if the maximum of `values` exceeds `min_ratio` × the minimum."""
    finite = np.asarray(values, dtype=float)
    finite = finite[np.isfinite(finite)]
    if len(finite) and 0 < finite.min() * min_ratio < finite.max():
        span = finite.max() / finite.min()
        axes.set(**{f"{axis_name}scale": "log"})
        axis = getattr(axes, f"{axis_name}axis")
        subs = (1, 2, 5) if span < 60 else (1, 3) if span < 600 else (1,)
        axis.set_major_locator(LogLocator(subs=subs, numticks=6))
        axis.set_major_formatter(TickFormatter())
        axis.set_minor_locator(NullLocator())


def find_inlier_limit(values: Iterable[float], sign: int) -> float:
    """Return the worst of `values` that is not so far from the best that it would flatten the others.

    Higher is better if `sign` is 1. The result is NaN if no value is finite.
    """
    losses = np.sort([-sign * value for value in values if np.isfinite(value)])
    if not len(losses):
        return np.nan
    distances = losses - losses[0]
    quartile = distances[max(3 * (len(losses) - 1) // 4, min(1, len(losses) - 1))]
    max_distance = max(_OUTLIER_FACTOR * quartile, _MIN_RELATIVE_RANGE * abs(losses[0]))
    return float(-sign * losses[distances <= max_distance][-1])


def limit_axis(
    axes: Axes, axis_name: str, visible: Sequence[float], points: Sequence[tuple[float, float]] = ()
) -> None:
    """Fit the axis `axis_name` to the values `visible`, and mark at its ends the (x, y) `points` beyond."""
    axis, index = getattr(axes, f"{axis_name}axis"), "xy".index(axis_name)
    transform, values = axis.get_transform(), np.array(visible, dtype=float)
    values = values[np.isfinite(values) & ((values > 0) | (axis.get_scale() != "log"))]
    if not len(values):
        return
    low, high = transform.transform(np.array([values.min(), values.max()]))
    padding = 0.08 * ((high - low) or abs(high) or 1)
    low, high = transform.inverted().transform(np.array([low - padding, high + padding]))
    axes.set(**{f"{axis_name}lim": (low, high)})
    coordinates = np.array(points, dtype=float).reshape(-1, 2)
    for limit, sign, markers in ((low, -1, "<v"), (high, 1, ">^")):
        outside = coordinates[sign * coordinates[:, index] > sign * limit]
        outside[:, index] = limit
        if len(outside):
            marker_style: dict[str, Any] = {"color": BLACK, "mfc": "white", "clip_on": False, "zorder": 5}
            axes.plot(*outside.T, markers[index], markersize=7, label="beyond the axis", **marker_style)


def add_row_panel(drawing: Drawing, names: Sequence[str], title: str = "", row_height: float = 0.27) -> Axes:
    """Add a panel with a row for each of `names`, with row 0 at the top."""
    labels = wrap_labels(names)
    if any("\n" in label for label in labels):
        row_height = 0.36
    axes = drawing.add_panel(title, 0.7 + row_height * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params("x", nbins=4)
    return axes


def mark_failures(axes: Axes, positions: Sequence[float] | np.ndarray, sign: int = -1) -> None:
    """Mark failures, which have no y value, at these x `positions` along the top of `axes`.

    With a `sign` of 1, higher values are better, and they go along the bottom.
    """
    if len(positions):
        transform, height = axes.get_xaxis_transform(), 0.97 if sign < 0 else 0.03
        axes.plot(positions, [height] * len(positions), transform=transform, label="failed", **FAILURE_STYLE)
        axes.update_datalim([(x, 0) for x in positions], updatey=False)
