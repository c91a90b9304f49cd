"""Tables that are easily misread, or that inflate a score."""

import calendar
from datetime import date, time

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from fracbp.config.data import Split
from fracbp.data.baselines import compute_baseline_scores
from fracbp.data.prepared import get_split_indices
from fracbp.data.scaling import compute_fences, find_isolated_outliers, find_sentinel
from fracbp.errors import UserError

ROWS = 60


@pytest.fixture
def plain():
    random = np.random.default_rng(1)
    return pd.DataFrame({"x": random.normal(5, 1, ROWS), "price": random.normal(50, 9, ROWS)}).round(2)


def get_column(dataset, name):
    return dataset.inputs[:, dataset.input_names.index(name)]


def test_a_file_without_a_header_loses_no_row(plain, load_table):
    frame = plain.assign(kind=["red", "blue"] * 30, count=np.arange(ROWS) % 17)
    text = frame[["kind", "x", "price", "count"]].to_csv(index=False, header=False)
    for target in ("4", "last"):  # a cell further down holds a 4 too
        dataset = load_table(text, target=target)
        np.testing.assert_array_equal(dataset.targets[:, 0], frame["count"])
        assert dataset.input_names == ["1=blue", "1=red", "2", "3"] and not dataset.checks
    with pytest.raises(UserError, match=r"no header, so name a column by position.*dataset\.header=true"):
        load_table(text, target="price")


def test_invalid_cell_does_not_turn_first_row_into_header(plain, load_table):
    rows = plain.assign(a=1.5).to_csv(index=False, header=False)
    with pytest.raises(UserError, match="row 1, column '1': 'about 5' is not a number"):
        load_table("about 5,40.5,1.5\n" + rows, target="2")


def test_a_class_of_one_row_is_named(plain, load_table):
    [check] = load_table(plain.assign(price=["low"] * 30 + ["high"] * 29 + ["hihg"])).checks
    assert "classes of one row (hihg)" in check


def test_first_row_with_blanks_is_not_a_title(plain, load_table):
    rows = plain.assign(a=1.5, b=2.5, c=3.5).to_csv(index=False, header=False)
    dataset = load_table("Survey\n,77.5,,,\n" + rows, target="2")
    assert dataset.targets[:, 0].tolist() == [77.5, *plain.price]
    assert "Skipped: row 1, above the table (Survey)" in dataset.notes


@pytest.mark.parametrize("gap", ["   ", "\t", " \t "])
def test_any_whitespace_separates(gap, plain, load_table):
    rows = [f'  {x} {price}{gap}"flat {n}"\n' for n, (x, price) in enumerate(plain.to_numpy())]
    for header, target in (("", "2"), ("x price name\n", "price")):
        dataset = load_table(header + "".join(rows), target=target)
        np.testing.assert_array_equal(np.hstack([dataset.inputs, dataset.targets]), plain)
    with pytest.raises(UserError, match="row 62: it has fewer cells"):
        load_table("x price name\n" + "".join(rows) + "1.5 2.5\n")


def test_a_header_that_could_be_data_is_named_and_a_setting_settles_it(plain, load_table):
    text = plain.set_axis([1990, 2005], axis=1).to_csv(index=False)
    [check] = load_table(text, target="last").checks[:1]
    assert "row 1 (1990, 2005) was taken as data" in check and "dataset.header=true" in check
    settled = load_table(text, target="last", header=True)
    assert (len(settled.targets), settled.target_names, settled.checks) == (ROWS, ["2005"], [])
    by_a_cell = load_table(
        plain.assign(kind=["red", "blue"] * 30).to_csv(index=False, header=False), target="red"
    )
    assert "was taken as the header" in by_a_cell.checks[0]


def test_a_row_of_units_is_skipped_and_named(plain, load_table):
    dataset = load_table(plain.to_csv(index=False).replace("price\n", "price\nmetres,euros\n"))
    np.testing.assert_array_equal(dataset.targets[:, 0], plain.price)
    assert "Skipped: row 2, as units or a second header (metres, euros)" in dataset.notes
    sparse = load_table(plain.assign(a=1.5, b=2.5).to_csv(index=False).replace("b\n", "b\n,$,-,\n"))
    np.testing.assert_array_equal(sparse.targets[:, 0], plain.price)


def test_serial_numbers_of_which_some_have_letters_are_labels(plain, load_table):
    serials = [f"B/{n} x{n}" if n % 5 == 0 else str(8000 + 13 * n) for n in range(ROWS)]
    assert "Excluded: serial (mostly unique labels)" in load_table(plain.assign(serial=serials)).notes


def test_unbalanced_quotes_are_reported(plain, load_table):
    lines = plain.assign(remark="fine").to_csv(index=False).splitlines()
    lines[6], lines[30] = lines[6].replace("fine", '"wide'), lines[30].replace("fine", '12"')
    [check] = load_table("\n".join(lines)).checks
    assert "row 7, column 'remark', makes one cell of 25 lines" in check
    assert not load_table(plain.assign(remark="two\nlines")).checks


def test_time_of_day_with_dots_is_not_a_date(plain, load_table):
    hours = np.arange(ROWS) % 24
    dataset = load_table(plain.assign(at=[f"{hour:02}.30.00" for hour in hours]))
    np.testing.assert_allclose(get_column(dataset, "at"), (hours + 0.5) / 24)
    np.testing.assert_allclose(
        get_column(dataset, "at (hour sin)"), np.sin((hours + 0.5) * np.pi / 12), atol=1e-8
    )
    dates = load_table(plain.assign(at=[f"03.{13 + n % 15}.21" for n in range(ROWS)]))
    assert get_column(dates, "at")[0] == (pd.Timestamp("2021-03-13") - pd.Timestamp(0)).days


def test_a_date_carries_its_hour_weekday_and_season(plain, load_table):
    minutes = np.random.default_rng(0).integers(0, 3 * 365 * 24 * 60, ROWS)
    moments = pd.Series(pd.Timestamp("2019-01-01") + pd.to_timedelta(minutes, "min"))
    dataset = load_table(plain.assign(at=moments))
    fractions = {
        "hour": (moments.dt.hour + moments.dt.minute / 60) / 24,
        "weekday": (moments.dt.day_of_week - calendar.THURSDAY) / 7,
        "season": (moments.dt.day_of_year - 1) / 365,
    }
    for cycle, fraction in fractions.items():
        actual = get_column(dataset, f"at ({cycle} cos)") + 1j * get_column(dataset, f"at ({cycle} sin)")
        tolerance = 0.04 if cycle == "season" else 1e-6
        np.testing.assert_allclose(actual, np.exp(2j * np.pi * fraction), atol=tolerance)


@pytest.mark.parametrize("pattern", ["%Y%m%dT%H%M%S", "%Y%m%dT%H%MZ", "%Y%m%d %H:%M:%S", "%Y%m%d"])
def test_iso_8601_basic_format_is_a_date(pattern, plain, load_table):
    moments = pd.date_range("2019-11-01", periods=ROWS, freq="31h" if "%H" in pattern else "3D")
    frame = plain.assign(at=moments.strftime(pattern))
    expected = (moments - pd.Timestamp(0)) / pd.Timedelta(days=1)
    np.testing.assert_allclose(get_column(load_table(frame), "at"), expected, rtol=1e-12)
    assert "at (weekday sin)" in load_table(frame, time="at").input_names
    assert get_split_indices(load_table.spec, Split()).test.tolist() == list(range(48, ROWS))
    assert "at (weekday sin)" not in load_table(frame, preparation=2).input_names


def test_eight_digit_amounts_stay_numeric(plain, load_table):
    amounts = 20_100_101 + 7 * np.arange(ROWS)
    np.testing.assert_array_equal(get_column(load_table(plain.assign(at=amounts)), "at"), amounts)


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        ("37h", "day, hour, weekday"),
        ("D", "day, weekday"),
        ("9D", "day, weekday, season"),
        *((frequency, "day, season") for frequency in ("MS", "ME", "BMS", "BME", "QS")),
        ("YE", None),
    ],
)
def test_calendar_features_follow_the_resolution(frequency, expected, plain, load_table):
    moments = pd.date_range("1985-02-20 12:00", periods=ROWS, freq=frequency, tz="Europe/Paris")
    frame = plain.assign(at=moments)
    assert f"Dates: at{f' ({expected})' if expected else ''}" in load_table(frame).notes
    assert "at (weekday sin)" in load_table(frame, preparation=2).input_names


@pytest.mark.parametrize(
    ("header", "name"),
    [([time(7, 30), time(9, 15)], "9:15"), ([date(2024, 1, 1), date(2024, 2, 1)], "2024-02-01")],
)
def test_times_above_numbers_are_a_header(header, name, plain, load_table, tmp_path):
    rows = pd.DataFrame([header, *plain.to_numpy().tolist()])
    rows.to_excel(tmp_path / "a.xlsx", index=False, header=False)
    for target in (name, "2"):
        dataset = load_table(None, "a.xlsx", target=target)
        assert dataset.targets[:, 0].tolist() == plain.price.tolist() and not dataset.checks


def test_two_digit_years_keep_their_order_or_are_refused(plain, load_table):
    years = 1958 + np.arange(ROWS)
    dataset = load_table(plain.assign(at=[f"20/06/{year % 100:02}" for year in years]), time="at")
    assert years[get_split_indices(load_table.spec, Split()).test].tolist() == list(range(2006, 2018))
    assert "read as 1958 to 2017" in dataset.checks[0]
    with pytest.raises(UserError, match="could lie in either century"):
        load_table(plain.assign(at=[f"20/06/{n * 5 // 3:02}" for n in range(ROWS)]))


def test_a_blank_is_a_category(plain, load_table):
    dataset = load_table(plain.assign(lift=["yes", None] * 30))
    assert dataset.input_names == ["lift=yes", "lift (blank)", "x"]
    assert dataset.inputs[:2, :2].tolist() == [[1, 0], [0, 1]]


def test_only_variant_spellings_merge_and_each_merge_is_listed(plain, load_table):
    frame = plain.assign(
        gene=["BB", "BB", "BB", "Bb", "bb"] * 12, town=["Pau"] * 29 + ["PAU"] + ["Albi"] * 30
    )
    dataset = load_table(frame)
    assert dataset.input_names == ["gene=BB", "gene=Bb", "gene=bb", "town=Albi", "town=Pau", "x"]
    assert get_column(dataset, "town=Pau").sum() == 30
    assert "Merged: in town, PAU → Pau" in dataset.notes


@pytest.mark.parametrize("settings", [{"task": "classification"}, {"categorical": ("price",)}])
def test_codes_that_are_equal_as_numbers_stay_apart(settings, plain, load_table):
    dataset = load_table(plain.assign(price=["3.2", "3.20", "4.1"] * 20), **settings)
    assert (dataset.classes, dataset.targets[:3].tolist()) == (["3.2", "3.20", "4.1"], [0, 1, 2])


def test_outliers_and_sentinels_are_reported(plain, load_table):
    assert not load_table(plain).checks
    for name in ("x", "price"):
        check, *_ = load_table(plain.assign(**{name: plain[name].mask(plain.index == 8, 8888.5)})).checks
        assert f"{name} (8888.5 in row 10)" in check
    marked = plain.mask(plain.index.to_series() % 6 == 0, -200, axis=0)
    [check] = load_table(marked).checks
    assert "-200 recurs" in check and "in price, x" in check and "dataset.missing" in check
    assert len(load_table(marked, missing=("-200",)).targets) == 50


def test_an_extreme_target_stays_only_in_the_test_set(plain, load_table):
    plain.loc[8, "price"] = -7777.5
    assert not any("exclude" in check for check in load_table(plain, preparation=2).checks)
    earlier_spec = load_table.spec
    assert "sets exclude row 10" in load_table(plain).checks[1]
    test_count = 0
    for seed in range(12):
        actual, earlier = (
            get_split_indices(spec, Split(seed, 0.2)) for spec in (load_table.spec, earlier_spec)
        )
        assert actual.test.tolist() == earlier.test.tolist()
        assert {*actual.train, *actual.validation} == {*earlier.train, *earlier.validation} - {8}
        test_count += 8 in actual.test
    assert 0 < test_count < 12


def test_heavy_tails_and_subpopulations_are_not_isolated_outliers():
    random = np.random.default_rng(0)
    assert not any(len(find_isolated_outliers(random.lognormal(size=1000))) for _ in range(100))
    assert not len(find_isolated_outliers(np.append(random.normal(size=1000), random.normal(500, 1, 8))))


def test_clean_columns_have_no_outliers_or_sentinels():
    random = np.random.default_rng(0)
    mostly_zero = random.uniform(1, 900, 2000) * (np.arange(2000) < 42)
    rare_flag = (np.arange(2000) < 3).astype(float)
    for values in (random.normal(size=2000), random.exponential(size=2000), mostly_zero, rare_flag):
        low, high = compute_fences(values[:, None])
        assert low <= values.min() and values.max() <= high and find_sentinel(values) is None


@pytest.mark.parametrize("name", ["id", "line", "Unnamed: 0"])
def test_a_row_counter_with_a_gap_is_left_out(name, plain, load_table):
    frame = plain.assign(**{name: np.delete(np.arange(1, ROWS + 2), 20)})
    assert load_table(frame).input_names == ["x"]
    assert name in load_table(frame, keep=(name,)).input_names


def test_a_run_of_years_stays_an_input_and_is_named(plain, load_table):
    dataset = load_table(plain.assign(year=1950 + np.arange(ROWS)))
    assert dataset.input_names == ["x", "year"] and "year counts the rows" in dataset.checks[0]


@pytest.mark.parametrize("seed", range(3))
def test_duplicate_rows_stay_in_one_split(seed, plain, load_table):
    originals = np.random.default_rng(seed).integers(0, ROWS, 200)
    load_table(plain.iloc[originals].assign(id=range(200)))
    for fold in range(3):
        rows = get_split_indices(load_table.spec, Split(seed, 0.2, fold))
        assert sorted(np.concatenate(rows)) == list(range(200)) and 40 <= len(rows.test) < 50
        assert sum(len(set(originals[part])) for part in rows) == len(set(originals))


def test_equal_rows_of_low_cardinality_table_are_not_duplicates(load_table):
    cases = np.random.default_rng(0).integers(0, 3, (300, 3))
    assert load_table(pd.DataFrame(cases, columns=["deck", "age", "price"])).copies is None


def test_a_row_that_fills_much_of_a_table_is_split_like_any_other(plain, load_table):
    plain[:20] = 0
    assert load_table(plain).copies is None


def test_a_test_file_that_repeats_training_rows_is_named(plain, load_table, tmp_path):
    plain[45:].to_csv(tmp_path / "test.csv", index=False)
    [check] = load_table(plain[:50], test_path=str(tmp_path / "test.csv")).checks
    assert "repeats 5 training rows" in check


def test_baselines_match_mean_and_least_squares(plain, load_table):
    frame = plain.assign(price=plain.price + 30 * plain.x)
    load_table(frame)
    rows, scores = get_split_indices(load_table.spec, Split(3)), compute_baseline_scores(load_table.spec, 3)
    train, test = frame.iloc[rows.train], frame.iloc[rows.test]
    assert scores["constant"]["rmse"] == pytest.approx(
        np.sqrt(np.mean((test.price - train.price.mean()) ** 2))
    )
    least_squares = LinearRegression().fit(train[["x"]], train.price).score(test[["x"]], test.price)
    assert scores["linear"]["r2"] == pytest.approx(least_squares, abs=0.005)
