"""The manual names a counterpart for each distribution and transform of PyTorch 2.13."""

import csv
import importlib
import re
from pathlib import Path

import pytest

import chainprob

with (Path(__file__).parents[1] / "docs" / "from_pytorch.csv").open(encoding="utf-8") as file:
    ROWS = {row["PyTorch"].strip("`"): row["chainprob"] for row in csv.DictReader(file)}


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
