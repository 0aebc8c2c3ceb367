"""Counts by the logarithm of their mean, and their entropies, against mpmath."""

import chainer.functions as F
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.links import DistributionHead
from chainprob.testing import check_equivalent

from support import host, leaf, slopes

numpy_only = pytest.mark.parametrize("cpu", ["numpy"], indirect=True)
ETAS = [-1e4, -750, -110, -100, -20, -1]


def poisson(x, eta):
    return x * eta - mp.exp(eta) - mp.loggamma(x + 1)


def negative_binomial(x, eta, n=2.5):
    ways = mp.loggamma(x + n) - mp.loggamma(n) - mp.loggamma(x + 1)
    return ways + x * (eta - mp.log(n)) - (n + x) * mp.log1p(mp.exp(eta) / n)


FORMS = {
    "Poisson": (lambda eta: D.Poisson(log_lam=eta), poisson),
    "NegativeBinomial": (lambda eta: D.NegativeBinomial(2.5, log_mean=eta), negative_binomial),
    "dispersion": (
        lambda eta: D.NegativeBinomial.from_mean_dispersion(dispersion=0.4, log_mean=eta),
        negative_binomial,
    ),
}


def exact(log_mass, eta):
    logs = [log_mass(mp.mpf(x), eta) for x in range(24)]
    masses = list(map(mp.exp, logs))
    mean, above = mp.fdot(masses, range(24)), mp.fsum(masses[3:])
    variance = mp.fdot(masses, [(x - mean) ** 2 for x in range(24)])
    tails = {
        "log_prob": logs[2],
        "log_cdf": mp.log1p(-above),
        "log_survival_function": mp.log(above),
    }
    moments = {"mean": mean, "variance": variance, "stddev": mp.sqrt(variance)}
    return tails | moments | {"entropy": -mp.fdot(masses, logs)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("cpu", "dtype"), [("numpy", "d"), ("numpy", "f")], indirect=["cpu"])
@pytest.mark.quick(when=lambda form: form != "dispersion")
def test_values_and_gradients_where_the_mean_underflows(form, cpu, dtype):
    make, log_mass = FORMS[form]
    with mp.workdps(40):
        pairs = [[exact(log_mass, eta + mp.mpf(h)) for h in (0, 1e-16)] for eta in ETAS]
        for name in pairs[0][0]:
            expected = [(at[name], (near[name] - at[name]) / 1e-16) for at, near in pairs]
            eta = leaf(ETAS, dtype)
            value = getattr(make(eta), name)
            value = value(2) if callable(value) else value
            np.testing.assert_allclose(
                np.transpose([host(value), *slopes(value, eta)]),
                np.array(expected, float),
                rtol=2e-5 if dtype == "f" else 1e-12,
                atol=1e-37 if dtype == "f" else 1e-300,
                err_msg=name,
            )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.quick(when=lambda form, cpu: (form, cpu) == ("Poisson", "compiled"))
def test_scores_at_either_end(form, cpu):
    make, log_mass = FORMS[form]
    eta = leaf([[-110], [80], [-np.inf]])
    value = make(eta).log_prob([0, 3])
    expected = [[float(log_mass(x, eta)) for x in (0, 3)] for eta in (-110, 80)]
    check_equivalent(value, np.float32([*expected, [0, -np.inf]]), rtol=1e-6, atol=1e-37)
    far = -2 * np.exp(80) if form == "Poisson" else -5
    check_equivalent(slopes(value, eta), [np.float32([[3], [far], [0]])], rtol=1e-6)


@numpy_only
@pytest.mark.parametrize("form", FORMS)
def test_a_rate_that_underflows_is_not_zero(form, cpu):
    dist = FORMS[form][0](np.float32([-110, -np.inf]))
    assert host(dist.icdf(1)).tolist() == [np.inf, 0]
    assert not host(dist.sample(3)).any()
    assert not host(dist.mode).any()
    kl = chainprob.kl_divergence(dist, D.Bernoulli(0.5))
    check_equivalent(kl, np.float32([np.inf, np.log(2)]))
    with pytest.raises(ValueError, match=r"log_\w+ must .* but is inf"):
        FORMS[form][0](np.inf)


@numpy_only
@pytest.mark.parametrize("logs", [(True, True), (True, False), (False, True)], ids=str)
def test_kl_between_poissons(logs, cpu):
    def kl(a, b):
        a, b = (x if is_log else mp.log(x) for x, is_log in zip((a, b), logs, strict=True))
        return mp.exp(a) * (a - b - 1) + mp.exp(b)

    etas = np.array([[0.5, -900], [-900, 0.5], [2, 2.001], [-110, -100], [700, 699], [-3, 4]]).T
    columns = [x if is_log else np.exp(x.clip(-600)) for x, is_log in zip(etas, logs, strict=True)]
    leaves = [leaf(x, "d") for x in columns]
    p, q = (
        D.Poisson(**{"log_" * is_log + "lam": x}) for x, is_log in zip(leaves, logs, strict=True)
    )
    value = chainprob.kl_divergence(p, q)
    with mp.workdps(450):
        h, points = mp.mpf(10) ** -30, [tuple(map(mp.mpf, x)) for x in zip(*columns, strict=True)]
        expected = [
            [
                kl(a, b),
                (kl(a + a * h, b) - kl(a, b)) / (a * h),
                (kl(a, b + b * h) - kl(a, b)) / (b * h),
            ]
            for a, b in points
        ]
    found = np.transpose([host(value), *slopes(value, *leaves)])
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-11)


@numpy_only
def test_kl_at_rates_of_zero_and_beyond_overflow(cpu):
    a, b = leaf([-np.inf, -np.inf, 0, 800, 800, 0]), leaf([-np.inf, 0, -np.inf, 800, 0, 800])
    kl = chainprob.kl_divergence(D.Poisson(log_lam=a), D.Poisson(log_lam=b))
    assert host(kl).tolist() == [0, 1, np.inf, 0, np.inf, np.inf]
    assert np.array(slopes(kl, a, b)).tolist() == [[0] * 6, [0, 1, 0, 0, 0, 0]]
    eta = leaf(-1000)
    kl = chainprob.kl_divergence(D.Bernoulli(0.5), D.Poisson(log_lam=eta))
    assert (kl.item(), *slopes(kl, eta)) == pytest.approx((500 - np.log(2), -0.5))


@numpy_only
@settings(max_examples=15)
@given(st.floats(-18, 12), st.floats(-60, 6))
def test_negative_binomial_entropy_against_its_sum(cpu, log_n, log_odds):
    log_odds = min(log_odds, 8 - log_n)
    n, odds = np.exp(np.longdouble([log_n, log_odds]))
    x = np.arange(int(n * odds + 50 * (np.sqrt(n * odds * (1 + odds)) + odds + 1)))
    rises = np.log((x + n) / (x + 1) * odds / (1 + odds))
    logs = np.r_[0, rises.cumsum()] - n * np.log1p(odds)
    found = D.NegativeBinomial(np.array(n, "d"), logit=-log_odds).entropy.item()
    assert found == pytest.approx(float(-(np.exp(logs) * logs).sum()), rel=1e-11, abs=0)


@numpy_only
def test_entropies_in_the_limits(cpu):
    eta = np.array([9.2, 9.3, 80, 1e4])
    normal = 0.5 * (np.log(2 * np.pi * np.e) + eta)
    summed = [special.entr(stats.poisson.pmf(np.arange(20000), np.exp(x))).sum() for x in eta[:2]]
    check_equivalent(D.Poisson(log_lam=eta).entropy, np.r_[summed, normal[2:]], rtol=1e-10)
    check_equivalent(
        D.NegativeBinomial(1e60, log_mean=eta[:3]).entropy, np.r_[summed, normal[2]], rtol=1e-10
    )
    n, eta = np.array([0.7, 1, 30]), np.array([[52.0], [1e4]])
    gamma = stats.gamma(n).entropy() + eta - np.log(n)
    check_equivalent(D.NegativeBinomial(n, log_mean=eta).entropy, gamma, rtol=1e-13)
    # With a tiny n, the counts up to 1000 are summed, and the others are a Gamma density.
    n, log_odds, x = 0.01, 150, np.arange(1000)
    logs = special.gammaln(x + n) - special.gammaln(n) - special.gammaln(x + 1) - n * log_odds

    def term(t):
        log_mass = (n - 1) * mp.log(mp.exp(t) + n / 2) - mp.loggamma(n) - n * log_odds
        log_mass -= mp.exp(t - log_odds)
        return -mp.exp(log_mass + t) * log_mass

    rest = mp.quad(term, [mp.log(999.5), 20, 140, 150, 155])
    found = D.NegativeBinomial(np.array(n), logit=-log_odds).entropy.item()
    assert found == pytest.approx(float(rest) - np.exp(logs) @ logs, rel=1e-9)


@numpy_only
@pytest.mark.parametrize(
    ("family", "start"),
    [
        (D.Poisson, {"log_lam": 0}),
        (D.NegativeBinomial, {"n": 2, "log_mean": 0}),
        (D.NegativeBinomial.from_mean_dispersion, {"dispersion": 0.5, "log_mean": 0}),
    ],
)
def test_a_head_has_a_gradient_where_its_rate_underflows(family, start, cpu):
    head, name = DistributionHead(family, in_size=1, initialW=0, **start), list(start)[-1]
    assert len(list(head.params())) == 2 * len(start)
    getattr(head, f"W_{name}").array[...] = 1
    F.sum(head(np.float32([[-100], [-110]])).log_prob([1, 2])).backward()
    assert getattr(head, f"raw_{name}").grad == 3
    assert getattr(head, f"W_{name}").grad.item() == -320


def test_exactly_one_form():
    with pytest.raises(ValueError, match="exactly one of lam and log_lam"):
        D.Poisson(1, log_lam=0)
    with pytest.raises(ValueError, match="not p and log_mean"):
        D.NegativeBinomial(1, 0.5, log_mean=0)
    with pytest.raises(ValueError, match="exactly one of mean and log_mean, not none"):
        D.NegativeBinomial.from_mean_dispersion(dispersion=1)
    with pytest.raises(TypeError, match="needs a dispersion"):
        D.NegativeBinomial.from_mean_dispersion(1)
