"""The manual names a counterpart for each distribution and transform of PyTorch 2.13.

Those that it names for NumPyro must exist too.
"""

import csv
import importlib
import re
from pathlib import Path

import pytest

import chainprob


def read_table(name):
    with (Path(__file__).parents[1] / "docs" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


ROWS = {row["PyTorch"].strip("`"): row["chainprob"] for row in read_table("from_pytorch.csv")}


def test_the_list_is_complete():
    transforms = [name for name in ROWS if name.endswith("Transform")]
    assert (len(ROWS) - len(transforms), len(transforms)) == (41, 18)
    assert len(set(ROWS.values())) == len(ROWS)


@pytest.mark.parametrize("name", ROWS)
def test_the_counterpart_is_exported(name):
    path, counterpart = re.search(r"(chainprob\.\w+)\.(\w+)", ROWS[name]).groups()
    module = importlib.import_module(path)
    base = chainprob.transforms.Transform if name.endswith("Transform") else chainprob.Distribution
    assert counterpart in module.__all__
    assert issubclass(getattr(module, counterpart), base)


def test_what_is_named_for_numpyro_is_exported():
    rows = read_table("from_numpyro.csv")
    cells = [
        row["NumPyro" if row["chainprob"] == "the same names" else "chainprob"] for row in rows
    ]
    names = set(re.findall(r"\b[A-Z]\w\w+", " ".join(cells))) - {"PyTorch"}
    assert len(names) > 45
    assert names <= {*chainprob.distributions.__all__, *chainprob.transforms.__all__}
