"""The manual's examples may differ in a float's last digits, and in nothing else."""

import runpy
from pathlib import Path

import pytest

Checker = runpy.run_path(Path(__file__).parents[1] / "docs" / "doctest_numbers.py")["Checker"]
SHOWN = "array([-0.3132617,       -inf], dtype=float32)"


@pytest.mark.parametrize(
    ("want", "got", "passes"),
    [
        (SHOWN, "array([-0.31326163,        -inf], dtype=float32)", True),
        (SHOWN, "array([-0.3132717,       -inf], dtype=float32)", False),
        (SHOWN, "array([ 0.3132617,       -inf], dtype=float32)", False),
        (SHOWN, "array([-0.31326163,        nan], dtype=float32)", False),
        (SHOWN, "array([-0.31326163,       -inf])", False),
        ("0.75", "0.7499999403953552", True),
        ("[-2., 0.]", "[-1.9999999, -0.       ]", True),
        ("1e-30", "1.0000001e-30", True),
        ("0.0", "1e-30", False),
        ("1000000", "1000001", False),
        ("4.0", "4", False),
        ("(1.0, 2.0)", "(1.0,)", False),
    ],
)
def test_only_last_digits_are_forgiven(want, got, passes):
    assert Checker().check_output(f"{want}\n", f"{got}\n", 0) is passes
