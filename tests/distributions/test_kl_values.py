"""Every declared KL between scalar families, against numerical integration or summation."""

import itertools

import numpy as np
import pytest
from scipy import integrate, stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent, check_grads

from support.cases import Case, example
from support.declared import INFINITE_KL, has_kl_rule
from support.families import FAMILIES

ALIKE_ONLY = D.Categorical, D.Masked, D.TransformedDistribution


def declared():
    scalars = [(row, d) for row in FAMILIES if (d := example(row)).event_shape == ()]
    seen = set()
    for (p_row, p), (q_row, q) in itertools.product(scalars, repeat=2):
        is_infinite = (type(p).__name__, type(q).__name__) in INFINITE_KL
        # These rules ask that the classes, or what is wrapped and how, be the same on both sides.
        has_to_match = any(isinstance(d, ALIKE_ONLY) for d in (p, q))
        comparable = not has_to_match or p_row.make is q_row.make
        if is_infinite or (has_kl_rule(type(p), type(q)) and comparable):
            # test_declared.py has the list of pairs, so one rule of each class will do here.
            is_quick = not is_infinite and type(p) not in seen
            seen |= {type(p)} if is_quick else set()
            marks = [] if is_quick else [pytest.mark.exhaustive]
            yield pytest.param(p_row, q_row, id=f"{p_row.name}, {q_row.name}", marks=marks)


def numerically(p, q):
    if hasattr(p, "support") and hasattr(q, "support"):
        (low, high), (least, most) = p.support(), q.support()
        if low < least or high > most:
            return np.inf
    if hasattr(p, "pmf"):
        x = np.arange(p.ppf(1e-15), p.ppf(1 - 1e-15) + 1)
        return np.sum(p.pmf(x) * (p.logpmf(x) - q.logpmf(x)))
    edges = np.sort(np.append(p.ppf([0, 0.01, 0.5, 0.99, 1]), np.clip(q.ppf(0.5), *p.ppf([0, 1]))))

    if isinstance(getattr(p, "dist", None), type(stats.vonmises)):
        edges = np.array([-np.pi, 0, np.pi])  # one turn of a periodic density

    def term(x):
        return (
            p.pdf(x) * (p.logpdf(x) - q.logpdf(x)) if p.pdf(x) > 1e-40 else 0
        )  # SciPy's logs underflow

    return sum(integrate.quad(term, a, b, epsabs=1e-11)[0] for a, b in itertools.pairwise(edges))


@pytest.mark.parametrize(("p_row", "q_row"), list(declared()))
def test_value_and_gradients(p_row, q_row):
    p_case, q_case = Case(p_row, (), seed=1), Case(q_row, (), seed=2)

    def kl(p, q):
        return chainprob.kl_divergence(p_row.make(**p), q_row.make(**q))

    p, q = (case.family.reference(*case.parameters.values()) for case in (p_case, q_case))
    with np.errstate(all="ignore"):
        expected = numerically(p, q)
    check_equivalent(kl(p_case.parameters, q_case.parameters), expected, rtol=1e-8)
    parameters = *p_row.parameters.values(), *q_row.parameters.values()
    if expected == np.inf or all(values.count for values in parameters):
        return

    def on_the_domain(row, values):
        d = example(row)
        constraints = getattr(d, "base", d).arg_constraints
        return {name: constraints[name].retract(value) for name, value in values.items()}

    check_grads(
        lambda p, q: kl(on_the_domain(p_row, p), on_the_domain(q_row, q)),
        *(case.differentiable() for case in (p_case, q_case)),
        order=2,
    )
