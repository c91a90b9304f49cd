"""Validators of single settings. Each raises a one-line UserError that names the setting."""

import math
from collections.abc import Collection
from fractions import Fraction
from numbers import Integral, Real

from fracbp.errors import UserError, require


def check_choice(name: str, value: object, options: Collection[str]) -> None:
    require(value in options, f"{name}={value} is unknown: use one of {', '.join(options)}")


def check_integer(
    name: str, value: object, minimum: int, maximum: float = math.inf, otherwise: str = ""
) -> None:
    allowed = f"{minimum} or more" if maximum == math.inf else f"{minimum} to {maximum}"
    if otherwise:
        allowed += f", or {otherwise}"
    valid = isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum
    require(valid, f"{name}={value} is out of range: use an integer, {allowed}")


def check_positive(name: str, value: object, or_zero: bool = False) -> None:
    valid = isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0))
    require(valid, f"{name}={value} is out of range: use a finite number above 0{', or 0' * or_zero}")


def check_fraction(name: str, value: object, or_zero: bool = False) -> None:
    valid = isinstance(value, Real) and (0 < float(value) < 1 or (or_zero and value == 0))
    require(valid, f"{name}={value} is out of range: use a number between 0 and 1{', or 0' * or_zero}")


def check_bool(name: str, value: object) -> None:
    require(isinstance(value, bool), f"{name} must be a bool, got {value!r}: use true or false")


def parse_fraction(name: str, value: float | str) -> float:
    """Parse a number like `8/9`, `0.5` or `1`."""
    try:
        number = float(Fraction(value))
        return value if type(value) is float else number  # keeps the identity of a `tunable` default
    except (ValueError, ZeroDivisionError, OverflowError, TypeError):
        raise UserError(f"{name}={value} is not a finite number: write it like 8/9, 0.5 or 1") from None
