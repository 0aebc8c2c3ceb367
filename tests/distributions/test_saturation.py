"""Chains of maps that saturate: exact where each link can read a Point, and otherwise NaN."""

import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob import transforms as T
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes

Transformed = D.TransformedDistribution
LOG, LOGIT = T.Exp().inv, T.Sigmoid().inv
FAR = np.float32([-150, -40, -3, 0.5, 12, 40, 150])


def logit_beta(u, a, b):
    u = np.asarray(u, float)
    return a * special.log_expit(u) + b * special.log_expit(-u) - special.betaln(a, b)


def log_gamma(u, k):
    return stats.loggamma(k).logpdf(np.asarray(u, float))


def log_softplus(u):
    return np.where(u < -40, u, np.log(np.logaddexp(0, np.maximum(u, -40))))


def assert_close(found, expected, rtol=2e-5):
    np.testing.assert_allclose(host(found), expected, rtol, rtol)


def test_logit_beta(device):
    u = leaf(20, device=device)
    log_prob = Transformed(D.Beta(0.1, 0.1), LOGIT).log_prob(u)
    assert_close(log_prob, -4.981361, 1e-6)
    assert_close(slopes(log_prob, u)[0], -0.1, 1e-6)


def test_log_gamma(device):
    dist = Transformed(D.Gamma(0.001, 1), LOG)
    assert_close(dist.log_prob(leaf(-150, device=device)), -7.057179, 1e-6)


def test_gaussian_copula(device):
    normal = D.MultivariateNormal([0, 0], [[1, 0.8], [0.8, 1]])
    marginals = T.Cdf(D.Exponential(1)).inv
    for each in (marginals, T.Stack([marginals, T.Cdf(D.Gamma(1, 1)).inv])):
        dist = Transformed(normal, [T.Cdf(D.Normal(0, 1)), each])
        assert_close(dist.log_prob(leaf([30, 1], device=device)), -73.19280, 1e-6)


def test_the_simplex(device):
    alpha, u = np.array([0.01, 0.2, 0.03]), np.array([[-150, 200], [120, 0]])
    # The pieces of the stick are independent, and each is a Beta draw.
    expected = logit_beta(u[:, 0] - np.log(2), 0.01, 0.23) + logit_beta(u[:, 1], 0.2, 0.03)
    at, unbreak = leaf(u, device=device), T.StickBreaking().inv
    assert_close(Transformed(D.Dirichlet(alpha.tolist()), unbreak).log_prob(at), expected)
    permuted = Transformed(D.Dirichlet([0.2, 0.03, 0.01]), [T.Permute([2, 0, 1]), unbreak])
    assert_close(permuted.log_prob(at), expected)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 9])
def test_the_log_simplex_inverts_shares_that_underflow(size):
    onto, u = T.transform_to(chainprob.constraints.log_simplex), np.linspace(900, -900, size)
    check_equivalent(onto.inverse(onto(u)), u, rtol=1e-12, atol=1e-11)
    check_grads(onto.inverse, host(onto(u)))


def test_draws_go_as_far_as_their_law(device):
    k = leaf(0.001, device=device)
    dist = Transformed(D.Gamma(k, 1), LOG)
    u, log_prob = dist.sample_and_log_prob(2000, device.xp.random.default_rng(0))
    assert host(u).min() < -3000
    assert_close(log_prob, log_gamma(host(u), host(k)))
    # So far out the law is exponential, and the mean of the logarithm is digamma(k).
    assert stats.kstest(-0.001 * host(u), "expon").pvalue > 1e-3
    assert_close(slopes(u, k)[0] / 2000, special.polygamma(1, 0.001), 0.1)
    q = leaf([0, 1e-30, 0.5, 1], device=device)
    assert_close(dist.icdf(q), [-np.inf, -69078.13, -693.7236, np.inf])
    assert_close(dist.log_cdf(leaf(-5e4, device=device)), -50 - special.gammaln(1.001))


BETA, GAMMA = D.Beta(0.1, 0.2), D.Gamma(0.01, 1)
CHAINS = {
    "tanh": (
        BETA,
        [T.Affine(-1, 2), T.Tanh().inv],
        lambda u: logit_beta(2 * u, 0.1, 0.2) + np.log(2),
    ),
    "falling": (BETA, [T.Affine(1, -1), LOGIT], lambda u: logit_beta(u, 0.2, 0.1)),
    "reciprocal": (GAMMA, [T.Power(-1), LOG, T.Affine(0, 1)], lambda u: log_gamma(-u, 0.01)),
    "softplus": (
        GAMMA,
        T.Softplus().inv,
        lambda u: log_gamma(log_softplus(u), 0.01) - log_softplus(u) + special.log_expit(u),
    ),
    "there and back": (D.Normal(0, 50), [T.Sigmoid(), LOGIT], stats.norm(0, 50).logpdf),
    "probit": (
        BETA,
        T.Cdf(D.Normal(0, 10)).inv,
        lambda u: (
            stats.norm(0, 10).logpdf(u)
            - 0.9 * special.log_ndtr(u / 10)
            - 0.8 * special.log_ndtr(-u / 10)
            - special.betaln(0.1, 0.2)
        ),
    ),
    "bounded, through two cdfs": (
        D.Uniform(-200, 200),
        [T.Cdf(D.Normal(0, 10)), T.Cdf(D.Normal(0, 10)).inv],
        stats.uniform(-200, 400).logpdf,
    ),
}


@pytest.mark.parametrize(("base", "transforms", "reference"), CHAINS.values(), ids=CHAINS)
def test_chains(base, transforms, reference):
    dist = pickle.loads(pickle.dumps(Transformed(base, transforms)))
    with np.errstate(over="ignore"):
        assert_close(dist.log_prob(FAR), reference(FAR.astype(float)).astype("f"))
    u, log_prob = dist.sample_and_log_prob(500, np.random.default_rng(0))
    assert_close(log_prob, reference(host(u).astype(float)), 2e-4)
    assert_close(dist.log_prob(u), host(log_prob), 2e-4)
    assert stats.kstest(host(dist.cdf(u)), "uniform").pvalue > 1e-3
    q = np.float32([1e-4, 0.4, 0.999])
    np.testing.assert_allclose(host(dist.cdf(dist.icdf(q))), q, 1e-3)


@pytest.mark.parametrize("scale", [0.7, -0.7])
@pytest.mark.parametrize(
    ("base", "reference"),
    [
        (BETA, lambda u, size: logit_beta(u, 0.1, 0.2)),
        (GAMMA, lambda u, size: log_gamma(u - size, 0.01)),
    ],
)
def test_bounds_that_an_affine_map_has_rounded(base, reference, scale):
    moved = Transformed(base, T.Affine(np.float32([100.1, -0.3]), scale))
    dist, u = Transformed(moved, T.transform_to(moved.domain).inv), FAR[:5, None]
    u = u * np.float32(np.sign(scale))
    expected = reference(np.sign(scale) * u.astype(float), np.log(0.7))
    assert_close(dist.log_prob(u), np.broadcast_to(expected, (5, 2)))


def test_plain_bounds_beside_float64_data():
    base = D.TanhNormal(0, 20, 0.1, 0.3)
    dist = Transformed(base, T.transform_to(base.domain).inv)
    assert_close(dist.log_prob(FAR.astype(float)), stats.norm(0, 40).logpdf(FAR))


def test_a_logarithm_keeps_the_distance_to_one():
    y = np.float32([-300, -1e-20])
    log_x, log_rest = y.astype(float), np.log(-np.expm1(y.astype(float)))
    dist = Transformed(BETA, LOG)
    assert_close(dist.log_prob(y), 0.1 * log_x - 0.8 * log_rest - special.betaln(0.1, 0.2))
    assert -1e-12 < host(dist.sample(2000, np.random.default_rng(0))).max() < 0


def test_a_power_that_underflows():
    dist, y = Transformed(D.Gamma(0.01, 1), T.Power(0.01)), np.float32([0.05, 0.9])
    assert_close(dist.log_prob(y), stats.gengamma(0.01, 100).logpdf(y.astype(float)))
    assert stats.kstest(host(dist.sample(500, np.random.default_rng(0))), "uniform").pvalue > 1e-3


def test_data_on_a_closed_bound_keeps_its_density():
    assert_close(
        Transformed(D.Uniform(0, 1), T.Cdf(D.Exponential(2)).inv).log_prob([0, 1]),
        np.log(2) - [0, 2],
    )
    assert Transformed(D.HalfNormal(1), T.Power(2)).log_prob(0).item() == np.inf
    assert Transformed(D.Beta(2, 2), LOG).log_prob(0).item() == -np.inf
    assert Transformed(BETA, LOG).log_prob(0).item() == np.inf


def test_a_falling_map_keeps_a_tiny_level():
    dist = Transformed(D.Normal(0, 1), T.Affine(0, -1))
    assert_close(dist.icdf(np.float32([1e-30, 0, 1])), [special.ndtri(1e-30), -np.inf, np.inf])


def test_increasing_vectors_with_gaps_that_round_away():
    ordered = Transformed(D.Independent(D.Normal([0, 0, 0], 50), 1), T.Ordered())
    u = np.float32([7, -60, -90])
    dist = Transformed(ordered, T.Ordered().inv)
    assert_close(dist.log_prob(u), stats.norm(0, 50).logpdf(u).sum())


def test_gradients_through_two_cdfs():
    def results(y, loc, k, a):
        dist = Transformed(D.Normal(loc, 3), [T.Cdf(D.Normal(0, 1)), T.Cdf(D.Gamma(k, 1)).inv])
        other = Transformed(D.Gamma(k, 1), [T.Cdf(D.Gamma(a, 2)), T.Cdf(D.Beta(a, 0.5)).inv, LOGIT])
        return dist.log_prob(y), dist.log_survival_function(y), other.log_prob(y), other.icdf(0.3)

    check_grads(results, np.array([0.1, 90]), np.array(0.5), np.array(0.7), np.array(1.5))


def test_gradients_of_draws_by_the_bounds():
    def draw(low, high):
        dist = Transformed(D.TanhNormal(30, 1, low, high), LOG)
        return dist.sample_and_log_prob(3, np.random.default_rng(0))

    check_grads(draw, np.array(1.0), np.array(3.0))


class Logit(T.Transform):
    """A user's map, whose inverse rounds to 0 and 1."""

    domain, sign = chainprob.constraints.Interval(0, 1, "neither"), 1

    def forward(self, x):
        return F.log(x) - F.log(1 - x)

    def inverse(self, y):
        return F.sigmoid(y)

    def inverse_and_log_det(self, y):
        return F.sigmoid(y), -abs(y) - 2 * F.log1p(F.exp(-abs(y)))

    def log_det_jacobian(self, x):
        return -F.log(x) - F.log(1 - x)


class Rescored(D.Beta):
    def log_prob(self, x):
        return super().log_prob(x)


def f32(*values):
    return [np.array(value, "f") for value in values]


ELSEWHERE = {
    "Chainer's base": (chainer.distributions.Beta(*f32(0.1, 0.2)), LOGIT),
    "a subclass": (Rescored(0.1, 0.2), LOGIT),
    "a user's map": (BETA, Logit()),
    "a user's map in between": (BETA, [Logit(), T.Sigmoid(), LOGIT]),
    "a user's map, then ours": (
        Transformed(D.Logistic(0, 1), [T.Sigmoid(), T.Cdf(BETA).inv]),
        Logit(),
    ),
}


@pytest.mark.parametrize(("base", "transforms"), ELSEWHERE.values(), ids=ELSEWHERE)
def test_what_cannot_be_exact_is_nan(base, transforms, device):
    u = np.arange(-120, 120, 0.75, "f")
    if device.xp is not np and not isinstance(base, chainprob.Distribution):
        base = chainer.distributions.Beta(*map(device.send, f32(0.1, 0.2)))
    found = host(Transformed(base, transforms).log_prob(device.send(u)))
    given = ~np.isnan(found)
    assert given[abs(u) < 7].all()
    assert not given[abs(u) > 110].any()
    np.testing.assert_allclose(found[given], logit_beta(u[given], 0.1, 0.2), 1e-3)


def test_a_base_from_elsewhere_that_rounding_cannot_harm():
    dist = Transformed(chainer.distributions.Exponential(*f32(2)), LOG)
    assert_close(dist.log_prob(FAR[:5]), log_gamma(FAR[:5] + np.log(2), 1))
    dist = Transformed(
        chainer.distributions.Uniform(low=np.zeros((), "f"), high=np.ones((), "f")), LOGIT
    )
    assert_close(dist.log_prob(FAR), stats.logistic.logpdf(FAR))
    assert np.isnan(host(dist.log_cdf(FAR))).tolist() == [True] + [False] * 6
    assert np.isnan(dist.survival_function(40).item())


def test_errors_in_two_entries_do_not_hide_each_other():
    base = D.Independent(chainer.distributions.Beta(*f32([1, 1], [0.5, 1.5])), 1)
    assert np.isnan(host(Transformed(base, LOGIT).log_prob([[30, 60], [1, 2]]))).tolist() == [
        True,
        False,
    ]


def test_vectors_and_matrices_from_elsewhere():
    class Scatter(D.Wishart):
        def log_prob(self, x):
            return super().log_prob(x)

    for ours, theirs, u in [
        (
            D.Dirichlet([0.1] * 3),
            chainer.distributions.Dirichlet(*f32([0.1] * 3)),
            [[-150, 0], [-9, 9]],
        ),
        (
            D.Wishart(2, np.eye(2, dtype="f")),
            Scatter(2, np.eye(2, dtype="f")),
            [[0, 1, -20], [0, 1, -1]],
        ),
    ]:
        exact, found = (
            Transformed(d, T.transform_to(ours.domain).inv).log_prob(u) for d in (ours, theirs)
        )
        assert_close(found, [np.nan, host(exact)[1]])


def test_a_cdf_from_elsewhere():
    marginal = T.Cdf(chainer.distributions.Exponential(*f32(1))).inv
    dist = Transformed(D.Normal(0, 2), [T.Cdf(D.Normal(0, 1)), marginal])
    exact = Transformed(D.Normal(0, 2), [T.Cdf(D.Normal(0, 1)), T.Cdf(D.Exponential(1)).inv])
    assert_close(dist.log_prob([2, 30]), [exact.log_prob(2).item(), np.nan])


def test_saturated_draws_from_elsewhere_are_nan():
    dist = Transformed(chainer.distributions.Gamma(*f32(0.01, 1)), LOG)
    u, log_prob = map(host, dist.sample_and_log_prob(1000, np.random.default_rng(0)))
    lost = np.isnan(u)
    assert lost.mean() == pytest.approx(np.exp(-0.87), abs=0.06)
    assert np.isnan(log_prob).tolist() == lost.tolist()
    assert_close(log_prob[~lost], log_gamma(u[~lost], 0.01), 1e-4)


def test_a_density_beside_atoms():
    dist = Transformed(D.Censored(GAMMA, high=5), LOG)
    u = np.float32([-800, -150, 0])
    assert_close(dist.log_prob(u), [np.nan, *log_gamma(u[1:], 0.01)])
    assert_close(dist.log_cdf(u[:2]), [np.nan, -1.5 - special.gammaln(1.01)])
    assert_close(dist.log_prob(np.log(5)), stats.gamma(0.01).logsf(5))


def test_masked_members_keep_their_jacobian():
    dist = Transformed(D.Masked(BETA, [True, False]), LOGIT)
    assert_close(dist.log_prob(40), [logit_beta(40, 0.1, 0.2), -40])


def test_a_component_may_have_a_narrower_support():
    parts = [GAMMA, D.Beta(0.1, 0.2), D.Uniform(2, 3), D.Pareto(4, 0.01)]
    dist = Transformed(D.Mixture(D.Categorical([0.25] * 4), parts), LOG)
    u = np.float32([-150, -1e-20, 0.9, 150])
    others = np.exp(logit_beta([-150, np.log(1e20)], 0.1, 0.2)) * [1, 1e20]
    others = [*others, np.exp(0.9), 0.01 * 4**0.01 * np.exp(-1.5)]
    assert_close(dist.log_prob(u), np.log((np.exp(log_gamma(u, 0.01)) + others) / 4))
    draws = dist.sample(1000, np.random.default_rng(0))
    assert stats.kstest(host(dist.cdf(draws)), "uniform").pvalue > 1e-3


def test_gradients_of_a_saturated_search():
    def quantiles(k, high):
        mixture = D.MixtureSameFamily(D.Categorical([0.5, 0.5]), D.Gamma(k, 1))
        return Transformed(D.Truncated(mixture, high=high), LOG).icdf([1e-9, 0.7])

    check_grads(quantiles, np.array([0.02, 0.5]), np.array(2.0))


def test_a_gpu_is_never_waited_for(double):
    for base in (
        D.Beta(leaf(0.1, device=double), 0.2),
        D.TanhNormal(leaf(0, device=double), 9, 1, 2),
    ):
        dist = Transformed(base, T.transform_to(base.domain).inv)
        u = double.send(FAR)
        double.xp.counts.clear()
        results = dist.log_prob(u), dist.log_cdf(u), *dist.sample_and_log_prob(50)
        assert not double.xp.counts.get("syncs")
        assert all(np.isfinite(host(result)).all() for result in results)
