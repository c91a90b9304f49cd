"""Formats numbers, ranges and lists as text."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import count
from typing import Any

from fracbp.config.model import Width

_SIGNIFICANT = re.compile(r"(\+?)(#?)\.(\d+)g")
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-7, 1e15  # other magnitudes use scientific notation


def format_significant(value: float, digits: int = 4, trailing_zeros: bool = False) -> str:
    """Round to `digits` significant digits, but keep the integer part: 25,713, not 2.571e+04."""
    if not _MIN_FIXED_POINT <= abs(value) < _MAX_FIXED_POINT:
        return f"{value:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").removesuffix(".") if decimals and not trailing_zeros else text


def format_number(value: float, format_spec: str = ".4g") -> str:
    """Format like `format`, but with a Unicode minus sign, and in fixed point for a spec like `.4g`."""
    if match := _SIGNIFICANT.fullmatch(format_spec):
        sign, zeros, digits = match.groups()
        text = (sign if value >= 0 else "") + format_significant(value, int(digits), bool(zeros))
    else:
        text = format(value, format_spec if abs(value) < _MAX_FIXED_POINT else ".3g")
    return text.replace("-", "−")


def limit_precision(format_spec: str, value: float, uncertainty: float) -> str:
    """Reduce a spec like `.4g` to the decimals that show two digits of `uncertainty`, which may be NaN."""
    match = _SIGNIFICANT.fullmatch(format_spec)
    if not (match and _MIN_FIXED_POINT <= uncertainty < _MAX_FIXED_POINT and math.isfinite(value)):
        return format_spec
    decimals = min(
        1 - math.floor(math.log10(uncertainty)),
        int(match[3]) - 1 - math.floor(math.log10(max(abs(value), uncertainty))),
    )
    return f"{match[1]},.{max(0, decimals)}f"


def format_level(level: float) -> str:
    """Format a confidence level, like `97.5%`. It keeps three significant digits of the error rate."""
    return f"{100 - float(f'{100 * (1 - level):.3g}'):.10g}%"


def select_number_format(pairs: Sequence[tuple[float, float]]) -> str:
    """Return the format with the fewest significant digits, from 4, that keeps each unequal pair distinct."""
    unequal = [pair for pair in pairs if pair[0] < pair[1] or pair[0] > pair[1]]  # without NaN
    for digits in range(4, 17):
        if all(format_significant(a, digits) != format_significant(b, digits) for a, b in unequal):
            break
    return f"#.{digits}g"


def format_order(alpha: float) -> str:
    ninths = alpha * 9  # the paper writes its orders as unreduced ninths
    if abs(ninths - round(ninths)) < 1e-9 and round(ninths) % 9:
        return f"{round(ninths)}/9"
    fraction = Fraction(alpha).limit_denominator(20)
    return str(fraction) if len(f"{alpha:g}") > 5 and float(fraction) == alpha else f"{alpha:g}"


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return format_significant(value, 6).replace(",", "")
    if isinstance(value, tuple):
        return str(list(value))
    return "null" if value is None else str(value)


def format_hidden(hidden: Width | None) -> str:
    """Format a width as `trials.csv` holds it."""
    return "" if hidden is None else format_value(hidden)


def get_layer_widths(width: Width | None) -> tuple[int, ...]:
    """Convert `width` to a tuple, so that integer and tuple widths can be sorted together."""
    return width if isinstance(width, tuple) else (width or 0,)


def format_range(values: Iterable[Any]) -> str:
    """Format the minimum and maximum of `values`, like `8` or `0.0625 to 0.125`."""
    ordered = sorted(values, key=get_layer_widths)
    return " to ".join(dict.fromkeys(map(_format_bound, (ordered[0], ordered[-1]))))


def _format_bound(bound: Any) -> str:
    """Round a float to three digits, unless that would show a decay rate such as β₂ as 1."""
    is_rounded = isinstance(bound, float) and not 0.999 < bound < 1
    return format_significant(bound, 3) if is_rounded else format_value(bound)


def number_duplicates(texts: Sequence[str]) -> list[str]:
    """Append `#1`, `#2` and so on to the duplicates in `texts`."""
    counts, used = Counter(texts), set(texts)
    unique = []
    for text in texts:
        if counts[text] > 1:
            numbered = (f"{text} #{number}" for number in count(1))
            text = next(candidate for candidate in numbered if candidate not in used)
            used.add(text)
        unique.append(text)
    return unique


def format_list(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
