"""Which cases of a grid ``make test`` runs. The others are exhaustive, for ``make test-all``.

Compiling a kernel costs far more than running it, and every backend shares a family's formula. So a
test over families is quick on NumPy, and on a compiled backend only for one family of each kind.
``@pytest.mark.quick(when=...)`` puts a function of some of the test's parameters in place of that.
"""

import inspect

from support.rows import Family

# A density, a count, a row of classes and a matrix.
KINDS = ("Normal-scale", "Bernoulli-logit", "Categorical-logit", "MultivariateNormal-scale_tril")


def is_quick(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if marker := item.get_closest_marker("quick"):
        when = marker.kwargs["when"]
        return when(*(parameters[name] for name in inspect.signature(when).parameters))
    family = parameters.get("family")
    is_compiled = any(
        parameters.get(f, "numpy") != "numpy" for f in ("device", "cpu", "gpu", "double")
    )
    return not (isinstance(family, Family) and is_compiled) or family.name in KINDS
