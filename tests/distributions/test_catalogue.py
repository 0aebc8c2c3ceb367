"""The catalogue as a whole: Chainer's surface, PyTorch's KL pairs, supports and stored pickles."""

import inspect
import pickle
from pathlib import Path

import chainer
import numpy as np
import pytest
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.cases import Case
from support.families import FAMILIES

CHAINERS = {
    "Beta": {"a": [1.5, 2], "b": [3, 0.7]},
    "Cauchy": {"loc": [0, 1], "scale": [1, 2]},
    "Chisquare": {"k": [3, 5]},
    "Dirichlet": {"alpha": [[1.5, 2, 3]]},
    "Exponential": {"lam": [0.5, 2]},
    "Gamma": {"k": [1.5, 2], "theta": [3, 0.7]},
    "Geometric": {"p": [0.3, 0.6]},
    "Gumbel": {"loc": [0, 1], "scale": [1, 2]},
    "Laplace": {"loc": [0, 1], "scale": [1, 2]},
    "LogNormal": {"mu": [0, 1], "sigma": [1, 0.5]},
    "OneHotCategorical": {"p": [[0.25, 0.25, 0.5]]},
    "Pareto": {"scale": [1, 2], "alpha": [3, 4]},
    "Poisson": {"lam": [0.5, 7]},
    "Uniform": {"low": [0, 1], "high": [2, 5]},
}


def test_every_chainer_class_is_here_with_its_arguments_in_order():
    theirs = {n: c for n, c in vars(chainer.distributions).items() if inspect.isclass(c)}
    assert len(theirs) == 19
    for name, cls in theirs.items():
        arguments = inspect.signature(cls).parameters.values()
        positional = [a.name for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]
        assert list(inspect.signature(getattr(D, name)).parameters)[: len(positional)] == positional


@pytest.mark.filterwarnings("ignore:.* of the cauchy distribution")
@pytest.mark.parametrize("name", CHAINERS)
def test_side_by_side_with_chainer(name):
    leaves = {key: leaf(value, float) for key, value in CHAINERS[name].items()}
    ours, theirs = (getattr(module, name)(**leaves) for module in (D, chainer.distributions))
    x = host(ours.sample(3, np.random.default_rng(0)))
    own = [key for key in vars(type(theirs)) if not key.startswith(("_", "sample"))]
    for key in own:
        found, expected = getattr(ours, key), getattr(theirs, key)
        if callable(expected):
            data = np.array([0.2, 0.7]) if key == "icdf" else x
            found, expected = found(data), expected(data)
            check_equivalent(
                *(slopes(y, *leaves.values()) for y in (found, expected)), atol=1e-14, name=key
            )
        if isinstance(expected, str | tuple):
            assert found == expected
        else:
            check_equivalent(found, expected, name=key)


# From PyTorch's table, less its rules for ExponentialFamily and TransformedDistribution.
PYTORCH_PAIRS = """
Bernoulli: Bernoulli Poisson
Beta: Beta ContinuousBernoulli Exponential Gamma Normal Uniform Pareto*
Binomial: Binomial
Categorical: Categorical
Cauchy: Cauchy
ContinuousBernoulli: ContinuousBernoulli Exponential Normal Uniform Pareto*
Dirichlet: Dirichlet
Exponential: Exponential Gamma Gumbel Normal Beta* ContinuousBernoulli* Pareto* Uniform*
Gamma: Gamma Exponential Gumbel Normal Beta* ContinuousBernoulli* Pareto* Uniform*
Geometric: Geometric
Gumbel: Gumbel Normal Beta* ContinuousBernoulli* Exponential* Gamma* Pareto* Uniform*
HalfNormal: HalfNormal
Independent: Independent
Laplace: Laplace Normal Beta* ContinuousBernoulli* Exponential* Gamma* Pareto* Uniform*
Normal: Normal Gumbel Laplace Beta* ContinuousBernoulli* Exponential* Gamma* Pareto* Uniform*
OneHotCategorical: OneHotCategorical
Pareto: Pareto Exponential Gamma Normal Beta* ContinuousBernoulli* Uniform*
Poisson: Poisson Bernoulli* Binomial*
Uniform: Uniform Beta ContinuousBernoulli Exponential Gamma Gumbel Normal Pareto
"""


def example(name, seed=0):
    row = next(row for row in FAMILIES if row.name.split("-")[0] == name)
    return row.make(**Case(row, (2,), seed=seed).parameters)


@pytest.mark.parametrize("line", PYTORCH_PAIRS.strip().splitlines(), ids=lambda s: s.split(":")[0])
def test_pytorchs_kl_pairs(line):
    first, others = line.split(":")
    for other in others.split():
        kl = host(chainprob.kl_divergence(example(first), example(other.rstrip("*"), seed=1)))
        assert kl.shape == (2,)
        assert (kl == np.inf if other.endswith("*") else kl >= 0).all(), other


def test_a_certain_count_is_the_exception_to_the_rule_of_supports():
    kl = chainprob.kl_divergence(D.Poisson([0, 1]), D.Bernoulli(0.25))
    check_equivalent(kl, np.array([-np.log(0.75), np.inf]))


@pytest.mark.parametrize("q", [D.Uniform(-4, 4), D.Cauchy(0, 1), D.Poisson(1)], ids=repr)
def test_the_rule_of_supports_claims_nothing_else(q):
    with pytest.raises(NotImplementedError, match="VonMises"):
        chainprob.kl_divergence(D.VonMises(0, 1), q)


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (D.Binomial(np.array([3, 3, 6]), np.array(0.3)), D.Binomial([3, 9, 4], 0.6)),
        (D.OneHotCategorical(np.array([0.2, 0.8])), D.OneHotCategorical(logit=[1, 0])),
        (D.BetaBinomial(4, np.array(2.0), 3), None),
        (D.Bernoulli(np.array([0.2, 0.9])), D.Poisson(2)),
        (D.OrderedLogistic(np.array([0.3]), [-1, 1]), D.Categorical([0.2, 0.3, 0.5])),
    ],
)
def test_sums_over_the_enumerated_support(p, q):
    support = p.enumerate_support()
    assert support.shape[1:] == p.batch_shape + p.event_shape
    assert p.enumerate_support(expand=False).shape[1:] == (1,) * len(p.batch_shape) + p.event_shape
    mass = host(p.prob(support))
    check_equivalent(mass.sum(axis=0), np.ones(p.batch_shape), rtol=1e-12)
    if q is not None:
        other = host(q._matched_to(p).prob(support))
        check_equivalent(chainprob.kl_divergence(p, q), special.rel_entr(mass, other).sum(0), 1e-10)


def test_kl_between_vector_families():
    p, q = np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.1, 0.3])
    x = np.array([(i, j, 4 - i - j) for i in range(5) for j in range(5 - i)])
    exact = special.rel_entr(*(stats.multinomial(4, v).pmf(x) for v in (p, q))).sum()
    kl = chainprob.kl_divergence(D.Multinomial(4, p), D.Multinomial([4, 5], q))
    check_equivalent(kl, np.array([exact, np.inf]), rtol=1e-12)

    def between_dirichlets(a, b):
        return chainprob.kl_divergence(D.Dirichlet(a), D.Dirichlet(b))

    # Splitting off one class at a time leaves independent Betas.
    betas = [D.Beta(v[:2], np.array([v[1] + v[2], v[2]])) for v in (9 * p, 5 * q)]
    check_equivalent(between_dirichlets(9 * p, 5 * q), host(chainprob.kl_divergence(*betas)).sum())
    check_grads(between_dirichlets, 9 * p, 5 * q, order=2)


@pytest.mark.parametrize(
    ("dist", "expected"),
    [
        (
            D.Dirichlet(np.array([1.0, 2, 4])),
            (np.diag([7, 14, 28]) - np.outer([1, 2, 4], [1, 2, 4])) / 392,
        ),
        (D.Multinomial(5, np.array([0.2, 0.8])), stats.multinomial(5, [0.2, 0.8]).cov()),
        (
            D.DirichletMultinomial(5, np.array([1.0, 2])),
            stats.dirichlet_multinomial([1, 2], 5).cov(),
        ),
    ],
)
def test_covariances(dist, expected):
    check_equivalent(dist.covariance, expected, rtol=1e-12)


def test_wide_counts():
    q = np.array([1e-9, 0.3, 1 - 1e-9])
    for dist, frozen in [
        (D.Poisson(np.array(1e6)), stats.poisson(1e6)),
        (D.Binomial(10**6, np.array(0.3)), stats.binom(10**6, 0.3)),
    ]:
        check_equivalent(dist.icdf(q), frozen.ppf(q), rtol=0)
        x = np.arange(*frozen.ppf([1e-16, 1 - 1e-16]))
        check_equivalent(dist.entropy, special.entr(frozen.pmf(x)).sum(), rtol=1e-8)
        check_equivalent(dist.icdf(dist.cdf(frozen.ppf(q[:2]))), frozen.ppf(q[:2]), rtol=0)


def test_delta():
    value = leaf([1, 2])
    dist = D.Delta(value)
    check_equivalent([dist.cdf(1), dist.log_prob(2)], [np.array([1, 0]), np.array([-np.inf, 0])])
    check_equivalent(slopes(dist.rsample(3), value), [np.array([3, 3])])
    check_equivalent(chainprob.kl_divergence(dist, D.Delta(2)), np.array([np.inf, 0]))
    check_equivalent([dist.entropy, dist.variance], [np.zeros(2)] * 2)


def test_a_von_mises_whose_samples_wrap():
    check_distribution(D.VonMises(3, 2), samples=4000)


@pytest.mark.parametrize("make", [D.Uniform, lambda *b, **k: D.TruncatedNormal(0, 1, *b, **k)])
def test_bounds_out_of_order(make):
    with pytest.raises(ValueError, match=r"low must be below high, but is not at index \(1,\)"):
        make([0, 2], 2)
    dist = make([0, 2], 2, validate_args=False)
    for value in dist.mean, dist.sample(), dist.log_prob(1), dist.cdf(9):
        assert np.isnan(host(value)).tolist() == [False, True]


def test_pickles_from_the_first_release_open():
    """Each entry holds a distribution, a point, and its log-probability when it was saved."""
    saved = pickle.loads((Path(__file__).parent / "pickles_format_1.pkl").read_bytes())
    assert len(saved) > 40
    for dist, x, log_prob in saved:
        check_equivalent(dist.log_prob(np.array(x)), np.array(log_prob), rtol=1e-5, name=repr(dist))
