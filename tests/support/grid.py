"""Which cases of a grid ``make test`` runs. The others are exhaustive, for ``make test-all``.

Tracing and compiling a formula cost far more than running it, so the quick cases cross the grid
once each way: a few tests take every family, and every test takes one family of each kind.
``@pytest.mark.quick(when=...)`` replaces the rules here with a function of the test's parameters.
"""

import inspect

import pytest

from support.families import FAMILIES
from support.rows import Family

# A density, a count, a row of classes and a matrix.
KINDS = ("Normal-scale", "Bernoulli-logit", "Categorical-logit", "MultivariateNormal-scale_tril")

always_quick = pytest.mark.quick(when=lambda: True)


_FIRST_ROWS = {row.name.split("-")[0]: row.name for row in reversed(FAMILIES)}.values()
# Of a family's parametrisations, only the first.
quick_once_a_class = pytest.mark.quick(when=lambda family: family.name in _FIRST_ROWS)


def is_quick(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # Each layout compiles anew there, and the tests of kernels try all the layouts.
    if "specialised" in (parameters.get("device"), parameters.get("cpu")):
        return item.path.parent.name == "kernels" and "family" not in parameters
    if marker := item.get_closest_marker("quick"):
        when = marker.kwargs["when"]
        return when(*(parameters[name] for name in inspect.signature(when).parameters))
    if isinstance(family := parameters.get("family"), Family):
        return family.name in KINDS
    # The device double runs g++ for every kernel. Tests that ask for it by name still get it.
    return parameters.get("device") != "double" or item.path.parent.name == "kernels"
