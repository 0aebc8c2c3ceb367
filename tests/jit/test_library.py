"""Every distribution, transform, Link and estimator gives the eager answer when it is recorded."""

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob import contraction, estimators, functions
from chainprob._cache import reachable

from support import leaf, specimens
from support.cases import Case, call, every_family, example
from support.declared import has_kl_rule
from support.recorded import check_like_eager, in_python

SEARCHES = ("icdf", "mean", "variance", "stddev", "entropy", "mode", "backward")


def two_cases(family):
    return [Case(family, seed=seed) for seed in (0, 1)]


def off_the_support(x):
    x = x.copy()
    x.flat[0], x.flat[-1] = (np.nan, -np.inf) if x.dtype.kind == "f" else (-1, 10**6)
    return x


@every_family
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scores_and_draws_are_native_and_follow_edge_data(family, dtype):
    def model(parameters, x):
        dist = family.make(**parameters)
        return dist.log_prob(x), dist.sample(2)

    first, second = two_cases(family)
    calls = [(case.leaves(dtype), case.data("log_prob", dtype)) for case in (first, second)]
    calls.insert(1, (first.leaves(dtype), off_the_support(calls[0][1])))
    recorded = check_like_eager(model, *calls, tolerance=2e-4 if dtype == "float32" else None)
    assert set(in_python(recorded)) <= {"argsort"} or "sample" in family.waits


@every_family
@pytest.mark.exhaustive
def test_every_other_method(family):
    methods = [name for name in family.methods if name != "log_prob"]

    def model(parameters, data):
        dist = family.make(**parameters)
        found = [call(dist, name, x) for name, x in zip(methods, data, strict=True)]
        return found + [chainprob.kl_divergence(dist, other) for other in others]

    others = [q for q in [example(family)] if has_kl_rule(type(q), type(q))]
    calls = [(case.leaves(), list(map(case.data, methods))) for case in two_cases(family)]
    left = in_python(check_like_eager(model, *calls))
    left = [name for name in left if name != "argsort"]  # no kernel sorts
    if family.name == "LowRankMultivariateNormal":  # or finds a QR factor
        left = [name for name in left if not name.startswith("GramFactor")]
    assert [name for name in left if not name.endswith(SEARCHES)] == []
    assert not left or family.waits


@every_family
def test_bad_parameters_raise_the_eager_error(family):
    case = Case(family)

    def model(parameters):
        return family.make(**parameters).log_prob(case.x)

    recorded = chainprob.jit(model)
    recorded(case.parameters)
    for name, values in family.parameters.items():
        bad = case.parameters | {name: np.full_like(case.parameters[name], values.bad)}
        with pytest.raises(ValueError, match="must") as eager:
            model(bad)
        with pytest.raises(ValueError, match="must") as replayed:
            recorded(bad)
        assert str(replayed.value) == str(eager.value)


def leaves_in(holder):
    found = {id(x): x for _, x in reachable(holder) if getattr(x, "requires_grad", False)}
    return list(found.values())


def check_follows_its_parameters(model, leaves, *args):
    """One recording has to serve before and after the leaves that it closes over have moved."""

    def calls():
        yield args
        for x in leaves:
            x.array[...] = x.array * 0.75 + (
                0.25 * x.array.mean(-1, keepdims=True) if x.ndim else 0
            )
        yield args

    return check_like_eager(model, calls=calls(), reached=leaves)


def specimens_of(table, *quick):
    def mark(test):
        test = pytest.mark.quick(when=lambda name: name in quick)(test)
        return pytest.mark.parametrize("name", table)(test)

    return mark


@specimens_of(specimens.DISTRIBUTIONS, "Masked", "transformed")
def test_a_distribution_that_was_built_outside(name):
    dist = specimens.DISTRIBUTIONS[name]()
    x = dist.sample(2, np.random.default_rng(0)).array

    def model(x):
        return dist.log_prob(x), dist.sample_and_log_prob(2)

    check_follows_its_parameters(model, leaves_in(dist), x)


@specimens_of(specimens.TRANSFORMS, "StickBreaking")
def test_a_transform(name):
    transform = specimens.TRANSFORMS[name]()

    def model(x):
        y = transform(x)
        if not transform.bijective:
            return y
        return y, transform.inv(y), transform.log_det_jacobian(x)

    x = leaf([[0.2, 0.5, 0.9], [1.5, 0.1, 0.4]], float)
    assert in_python(check_follows_its_parameters(model, leaves_in(transform), x)) == []


@specimens_of(specimens.LINKS, "Trainable")
def test_a_link(name):
    link = specimens.moved_on(specimens.LINKS[name]())

    def model(x):
        if "Head" in name:
            dist = link(F.cast(x, np.float32) if next(link.params()).dtype == "f" else x)
        elif name.startswith(("Trainable", "Flow")):
            dist = link()
        else:
            layer = link.given(x[:, :1]) if "context" in name else link
            return layer(x), layer.inv(x), layer.log_det_jacobian(x)
        return dist.log_prob(dist.sample(2).array)

    x = leaf([[0.2, 0.5, 0.9], [1.5, 0.1, 0.4]], float)
    check_follows_its_parameters(model, list(link.params()), x)


def _bound(estimator, family):
    def model(a, b):
        return estimator(lambda z: D.Normal(b, 1).log_prob(z), family(a), 4)

    return model


def _hmm(a, b):
    hmm = D.HiddenMarkovModel(a[0], b, D.Normal(a[1], 1), 3)
    return hmm.log_prob(a[2]), hmm.smooth(a[2]).logit, hmm.sample()


def _ssm(a, b):
    noise = D.MultivariateNormal(np.zeros(3), a @ a.T + np.eye(3))
    return D.LinearGaussianSSM(noise, b / 3, noise, a, noise).log_prob(b)


def _algebra(a, b):
    matrix = functions.add_diagonal(a @ a.T, 1)
    factor = functions.cholesky(matrix)
    return functions.solve_triangular(factor, b), functions.logdet(matrix)


def _large_factor(a, b):
    rows = F.tile(a, (8, 8)) * np.linspace(0.5, 1, 24)
    return D.MultivariateNormal(0 * rows[0], rows @ rows.T + np.eye(24)).log_prob(F.tile(b, 8))


MODELS = {
    "elbo": _bound(estimators.elbo, lambda a: D.Normal(a, 0.5)),
    "score function": _bound(estimators.elbo, lambda a: D.Bernoulli(logit=a)),
    "iwae": _bound(estimators.importance_weighted_bound, lambda a: D.Normal(a, 0.5)),
    "vimco": _bound(estimators.importance_weighted_bound, lambda a: D.Bernoulli(logit=a)),
    "hmm": _hmm,
    "ssm": _ssm,
    "algebra": _algebra,
    "large factor": _large_factor,
    "einsum": lambda a, b: contraction.einsum("ij,jk->i", a, b, semiring="log"),
    "Gaussian process": lambda a, b: D.MultivariateNormal(
        np.zeros(45), F.exp(-(((x := F.tile(F.flatten(a), 5))[:, None] - x) ** 2)) + np.eye(45)
    ).log_prob(F.tile(F.flatten(b), 5)),
    "indexed batch": lambda a, b: D.Normal(a, 1)[b.array.argmax(0)].log_prob(b),
    "flatten": lambda a, b: chainprob.flatten({"a": a, "b": [b]})[0],
    "Chainer's own": lambda a, b: chainer.distributions.Gamma(F.exp(a), F.exp(b)).log_prob(
        F.exp(a)
    ),
}


@specimens_of(MODELS, "elbo", "algebra")
def test_a_model(name):
    rng = np.random.default_rng(0)
    calls = [[leaf(x, float) for x in rng.normal(size=(2, 3, 3))] for _ in range(2)]
    left = in_python(check_like_eager(MODELS[name], *calls))
    assert not left
