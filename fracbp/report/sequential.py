"""The group-sequential design: at which seed counts a verdict is computed, and at what error rate.

The first look spends 2.5%, and every later one 0.5%. By the union bound, a study that starts at any seed
count and continues only to later looks gives a false verdict with a probability of at most 4.5%.
"""

SEED_COUNTS = (10, 20, 40, 80, 160)
FIRST_ERROR_RATE = 0.025
LATER_ERROR_RATE = 0.005
MIN_SEED_COUNT = 2  # fewer seeds give no interval, and spend nothing


def get_error_rate(seed_count: int) -> float:
    """Return the two-sided error rate of a verdict's interval. The first look is at up to 10 seeds."""
    return FIRST_ERROR_RATE if seed_count <= SEED_COUNTS[0] else LATER_ERROR_RATE


def list_later_seed_counts(seed_count: int) -> list[int]:
    """Return the looks that may follow one at `seed_count`. The first look cannot be taken twice."""
    looks = SEED_COUNTS if seed_count < MIN_SEED_COUNT else SEED_COUNTS[1:]
    return [count for count in looks if count > seed_count]


def get_next_seed_count(seed_count: int) -> int | None:
    """Return the look that follows one at `seed_count`, or None after the last."""
    return next(iter(list_later_seed_counts(seed_count)), None)
