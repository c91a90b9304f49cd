import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fracbp.config import data as table_spec
from fracbp.data.tabular import cells
from fracbp.errors import UserError


def format_csv(frame, **layout):
    return frame.to_csv(index=False, **layout)


def replace_cell(frame, row, column, value):
    """Set one cell. `row` is numbered as in a spreadsheet."""
    frame = frame.astype({column: object})
    frame.loc[row - 2, column] = value
    return frame


def format_german_number(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def assert_is_houses(dataset, houses):
    days = (houses.sold - pd.Timestamp(0)).dt.days
    towns = [houses.town == town for town in sorted(set(houses.town))]
    grades = [houses.grade == "large", houses.grade == "small"]
    expected = np.column_stack([houses.area, houses.change, *grades, days, *towns])
    beside_calendar = [not name.lower().startswith("sold (") for name in dataset.input_names]
    np.testing.assert_allclose(dataset.inputs[:, beside_calendar], expected, rtol=1e-14)
    np.testing.assert_allclose(dataset.targets[:, 0], houses.price, rtol=1e-14)


SAME = {
    "clean": format_csv,
    "semicolons, decimal commas": lambda f: format_csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: format_csv(f, decimal=","),
    "tabs": lambda f: format_csv(f, sep="\t"),
    "byte-order mark": lambda f: "\ufeff" + format_csv(f[["price", *f.columns.drop("price")]], quoting=1),
    "CRLF": lambda f: format_csv(f, lineterminator="\r\n"),
    "CR and a title": lambda f: "Houses\r\r" + format_csv(f, lineterminator="\r"),
    "blank rows": lambda f: format_csv(f).replace("\nH005", "\n\n  \n,,,,,,\nH005") + "\n\n",
    "title": lambda f: '"Sales, by\nprice"\nprice\n\n' + format_csv(f),
    "padded title": lambda f: "Sales; 2024,,,,,,\n,,,,,,\n" + format_csv(f),
    "header case and spaces": lambda f: format_csv(f.rename(columns=lambda name: f" {name.upper()} ")),
    "spaces after commas": lambda f: format_csv(f).replace(",", ", "),
    "trailing separator": lambda f: format_csv(f).replace("\n", ",\n"),
    "saved index": lambda f: f.to_csv(),
    "reversed columns": lambda f: format_csv(f[f.columns[::-1]]),
    "decomposed accents": lambda f: (
        unicodedata.normalize("NFD", format_csv(f[:40])) + format_csv(f[40:], header=False)
    ),
    "thousands points": lambda f: format_csv(
        f.assign(price=f.price.map(format_german_number)), sep=";", decimal=","
    ),
    "currency": lambda f: format_csv(f.assign(price=f.price.map("${:,.2f}".format))),
    "percent": lambda f: format_csv(f.assign(change=f.change.map("{:.0%}".format))),
    "accountants": lambda f: format_csv(f.assign(change=[f"({-x})" if x < 0 else x for x in f.change])),
    "day first": lambda f: format_csv(f, date_format="%d/%m/%Y"),
    "month first": lambda f: format_csv(f, date_format="%m/%d/%y"),
    "month names": lambda f: format_csv(f, date_format="%d %b %Y"),
}


@pytest.mark.parametrize("form", SAME)
def test_file_dialects(form, houses, load_table):
    assert_is_houses(load_table(SAME[form](houses)), houses)


def test_parquet_and_workbooks(houses, load_table, tmp_path):
    houses.set_index("town").to_parquet(tmp_path / "a.parquet")
    assert_is_houses(load_table(None, "a.parquet"), houses)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["price"]}).to_excel(book, sheet_name="Notes", index=False)
        houses.to_excel(book, sheet_name="2024", index=False, startrow=2, startcol=1)
    assert_is_houses(load_table(None, "a.xlsx"), houses)
    with pd.ExcelWriter(tmp_path / "a.xlsx", mode="a") as book:
        replace_cell(houses, 9, "area", "big").to_excel(book, sheet_name="2025", index=False)
    with pytest.raises(UserError, match=r"sheets 2024, 2025: choose one with dataset\.sheet"):
        load_table(None, "a.xlsx")
    with pytest.raises(UserError, match="sheet '2025', row 9, column 'area': 'big' is not a number"):
        load_table(None, "a.xlsx", sheet="2025")


def test_chinese_names_and_other_encodings(houses, load_table):
    text = format_csv(houses.rename(columns={"price": "价格"}))
    assert load_table(text, target="价格").target_names == ["价格"]
    for encoding in ("gb18030", "utf-16"):
        with pytest.raises(UserError, match=r"is not utf-8 text.*dataset\.encoding"):
            load_table(text.encode(encoding), target="价格")
        assert_is_houses(load_table(None, target="价格", encoding=encoding), houses)


REFUSED = [
    (lambda f: replace_cell(f, 7, "area", "about 90"), "row 7, column 'area': 'about 90' is not a number"),
    (
        lambda f: "Title\n\n" + format_csv(replace_cell(f, 7, "price", "12O")),
        "row 9, column 'price': '12O' is not a number",
    ),
    (lambda f: replace_cell(f, 7, "area", "12,5"), "row 7, column 'area': '12,5' has a decimal comma"),
    (lambda f: replace_cell(f, 3, "area", np.inf), "row 3, column 'area': 'inf' is infinite"),
    (lambda f: replace_cell(f, 3, "price", "-Infinity"), "row 3, column 'price': '-Infinity' is infinite"),
    (lambda f: replace_cell(f, 4, "sold", "soon"), "row 4, column 'sold': 'soon' is not a date"),
    (lambda f: f.assign(area=f.area.map("{} m2".format)), "row 2, column 'area'.* is not a number"),
    (lambda f: f.assign(area=["$1.5", "€2.5"] * 40), "row 3, column 'area'.*another unit"),
    (lambda f: f.assign(sold=["01/02/2024", "03/04/2024"] * 40), "day or month first.*dataset.dates"),
    (lambda f: f.assign(sold=["13/02/2024", "02/13/2024"] * 40), "row 3, column 'sold'.*not a date"),
    (
        lambda f: format_csv(f).replace("\nH005", "\nH005,extra"),
        "row 7: it has more cells than the header's 7",
    ),
    (lambda f: format_csv(f).replace("\nH005", '\n"H005'), "not a regular table .*row 7"),
    (lambda f: format_csv(f) + "Total,,900,1,,123456,\n", "row 82: 'Total' marks totals"),
    (lambda f: f.rename(columns={"price": "prices"}), "no column 'price'.*did you mean 'prices'"),
    (lambda f: f.rename(columns={"change": "area"}), "2 columns named 'area'"),
    (lambda f: "", "is empty"),
    (lambda f: "\n \n", "is empty"),
    (lambda f: f[:0], "no rows below its header"),
    (lambda f: f[:9], "has 9 rows with a target: it needs 10"),
    (lambda f: f.assign(price="dear"), "one class only, dear"),
    (lambda f: f.assign(price=3.5), "one value only"),
    (lambda f: f.assign(price=None), "no value in the target"),
    (lambda f: f.assign(price=f.id), "80 classes in 80 rows"),
    (lambda f: f[["price"]], "no feature column left"),
    (lambda f: f[["price", "id"]], "no usable feature"),
]


@pytest.mark.parametrize(("spoil", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_invalid_tables_raise_one_line_error(spoil, message, houses, load_table):
    with pytest.raises(UserError, match=message) as caught:
        load_table(spoil(houses))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["a.xlsx", "a.parquet", "a.arff", "a.mat", "a.npz", "a.npy", "a.csv.gz", "a.bz2", "a.xz", "a.zip"]
)
def test_damaged_files(name, load_table):
    with pytest.raises(UserError, match="is not a readable"):
        load_table("x,price\n1,2\n", name)


def test_ambiguous_decimal_separator_needs_the_setting(load_table):
    text = "x;price\n" + "".join(f"{row}.250;{row * 7}\n" for row in range(1, 21))
    with pytest.raises(
        UserError, match=r"row 2, column 'x': '1\.250' could .*dataset\.decimal=point or comma"
    ):
        load_table(text)
    assert load_table(text, decimal="point").inputs[0, 0] == 1.25
    assert load_table(text, decimal="comma").inputs[0, 0] == 1250
    assert load_table(text.replace(";", ",")).inputs[0, 0] == 1.25


def test_invalid_cell_late_in_a_long_file(load_table):
    text = "x,price\n" + "1.5,20.5\n2.5,30.5\n" * 140_000
    with pytest.raises(UserError, match="row 280002, column 'x': 'oops'"):
        load_table(text + "oops,1\n")
    with pytest.raises(UserError, match="row 280002, saw 3"):
        load_table(text + "1,2,3\n")


def test_size_limits(houses, load_table, monkeypatch):
    monkeypatch.setattr(table_spec, "MAX_CELLS", 600)
    with pytest.raises(UserError, match="80 × 13 values, over the limit of 600"):
        load_table(houses)
    monkeypatch.setattr(table_spec, "MAX_FILE_BYTES", 100)
    with pytest.raises(UserError, match="MiB, over the limit"):
        load_table(houses)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**12), 10**12), st.sampled_from(["", " ", "\u202f", "'", "other"]), st.booleans())
def test_formatted_numbers_round_trip(cents, thousands, comma):
    mark, other = ",." if comma else ".,"
    text = f"{cents / 100:,.2f}".translate({ord(","): thousands.replace("other", other), ord("."): mark})
    decimal = "comma" if comma else "point"
    assert cells.detect_decimal([text]) == decimal
    assert cells.parse_number(text, decimal) == (cents / 100, "")
