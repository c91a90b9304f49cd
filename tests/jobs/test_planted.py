"""One real study of each case with a known verdict. The benchmark repeats them to measure error rates."""

from scripts.benchmarks.planted import CASES, count_verdicts


def compute_verdicts(name):
    return {label: next(iter(counts)) for label, counts in count_verdicts(CASES[name], 1).items()}


def test_a_baseline_neither_beats_itself_nor_loses_to_it_at_any_scale():
    verdicts = compute_verdicts("itself")
    assert {verdicts[label] for label in CASES["itself"].contenders} <= {"equivalent", "undecided"}
    assert verdicts["SGD itself"] == "equivalent"


def test_a_crippled_rule_is_worse():
    assert compute_verdicts("crippled")["crippled SGD"] == "worse"


def test_a_rule_that_only_hides_a_schedule_is_matched_by_its_control():
    assert compute_verdicts("schedule")["a hidden schedule, against its control"] == "equivalent"


def test_on_badly_scaled_inputs_adam_is_better_and_a_long_memory_beats_its_control():
    verdicts = compute_verdicts("scaling")
    assert verdicts["Adam on badly scaled inputs"] == "better"
    assert verdicts["a long memory on them, against its control"] == "better"
