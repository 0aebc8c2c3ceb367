"""TanhNormal, LogisticNormal, the Concrete families and straight-through draws."""

import pickle

import chainer
import mpmath
import numpy as np
import pytest
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes


def rng():
    return np.random.default_rng(0)


def squashed(base, low=0, high=1):
    """The log density of ``low + (high - low) * expit(draw)``."""
    return lambda x: (
        base.logpdf(np.log((x - low) / (high - x))) + np.log(1 / (x - low) + 1 / (high - x))
    )


def concrete(x, p=(0.2, 0.3, 0.5), temperature=1.7):
    weights, size = p * x**-temperature, len(p)
    shares = weights / weights.sum(-1, keepdims=True)
    return np.log(special.gamma(size) * temperature ** (size - 1) * (shares / x).prod(-1))


def logistic_normal(x):
    u = np.log(np.stack([2 * x[:, 0] / (x[:, 1] + x[:, 2]), x[:, 1] / x[:, 2]], -1))
    return stats.norm([0.3, -0.2], 0.6).logpdf(u).sum(-1) - np.log(x).sum(-1)


ROWS = {
    "TanhNormal": (D.TanhNormal, {"loc": 0.3, "scale": 0.5}, squashed(stats.norm(0.6, 1), -1, 1)),
    "TanhNormal-bounds": (
        D.TanhNormal,
        {"loc": 0.3, "log_scale": -0.5, "low": -2, "high": 5},
        squashed(stats.norm(0.6, 2 * np.exp(-0.5)), -2, 5),
    ),
    "RelaxedBernoulli": (
        D.RelaxedBernoulli,
        {"temperature": 2, "p": 0.3},
        squashed(stats.logistic(special.logit(0.3) / 2, 0.5)),
    ),
    "LogitRelaxedBernoulli": (
        D.LogitRelaxedBernoulli,
        {"temperature": 0.5, "logit": 1},
        stats.logistic(2, 2).logpdf,
    ),
    "RelaxedOneHotCategorical": (
        D.RelaxedOneHotCategorical,
        {"temperature": 1.7, "logit": np.log([2, 3, 5])},
        concrete,
    ),
    "ExpRelaxedOneHotCategorical": (
        D.ExpRelaxedOneHotCategorical,
        {"temperature": 1.7, "logit": np.log([2, 3, 5])},
        lambda x: concrete(np.exp(x)) + x.sum(-1),
    ),
    "LogisticNormal": (D.LogisticNormal, {"loc": [0.3, -0.2], "scale": 0.6}, logistic_normal),
}
every_row = pytest.mark.parametrize("name", ROWS)


def make(name, device=None, dtype=float):
    family, parameters, _ = ROWS[name]
    leaves = {key: leaf(value, dtype, device) for key, value in parameters.items()}
    return family(**leaves), list(leaves.values())


@every_row
def test_density_and_the_score_of_a_draw(name):
    dist, leaves = make(name)
    x, log_prob = dist.sample_and_log_prob(5, rng())
    check_equivalent(x, dist.rsample(5, rng()), rtol=0)
    check_equivalent(dist.log_prob(x), ROWS[name][2](host(x)), rtol=1e-9)
    found, expected = ((v, slopes(v, *leaves)) for v in (log_prob, dist.log_prob(x)))
    check_equivalent(found, expected, rtol=1e-8, atol=1e-12)
    twin = pickle.loads(pickle.dumps(dist.expand((2, 5))[1]))
    check_equivalent(twin.log_prob(x), log_prob, rtol=1e-8)


@every_row
def test_samples_follow_the_density_and_gradients_are_right(name):
    check_distribution(make(name)[0], samples=2000)


@every_row
def test_density_integrates_to_one(name):
    """By the trapezoid rule over the logits, where every density is smooth and decays."""
    dist, step = make(name)[0], 0.3
    u = np.arange(-60, 60, step) if name.startswith("Logit") else np.arange(-14, 14, step)
    if dist.event_shape:
        log_x = special.log_softmax(np.stack(np.broadcast_arrays(u[:, None], u, 0), -1), -1)
        x, volume = (log_x, 1) if name.startswith("Exp") else (np.exp(log_x), np.exp(log_x.sum(-1)))
        volume = volume * step
    elif name.startswith("Logit"):
        x, volume = u, 1
    else:
        low, width = dist.domain.low, dist.domain.high - dist.domain.low
        x, volume = low + width * special.expit(u), width * special.expit(u) * special.expit(-u)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        assert (host(dist.prob(x)) * volume).sum() * step == pytest.approx(1, abs=1e-8)


@every_row
def test_edges_and_bad_parameters(name):
    dist, leaves = make(name)
    x = leaf(np.multiply.outer([np.inf, -np.inf], np.ones(dist.event_shape)), float)
    log_prob = dist.log_prob(x)
    assert (host(log_prob) == -np.inf).all()
    assert all((gradient == 0).all() for gradient in slopes(log_prob, x, *leaves))
    assert np.isnan(host(dist.log_prob(np.full(dist.event_shape, np.nan))))
    family, parameters, _ = ROWS[name]
    for key, value in parameters.items():
        spoiled = parameters | {key: np.multiply(value, np.nan).tolist()}
        with pytest.raises(ValueError, match=f"{family.__name__}: {key}"):
            family(**spoiled)
        unchecked = family(**spoiled, validate_args=False)
        for result in (*unchecked.sample_and_log_prob(), unchecked.log_prob(dist.sample())):
            assert np.isnan(host(result)).all()


@every_row
def test_on_the_gpu(name, gpu):
    (dist, leaves), (reference, theirs) = make(name, gpu), make(name)
    x = dist.sample(2, gpu.xp.random.default_rng(0)).array
    found, expected = dist.log_prob(x), reference.log_prob(host(x))
    assert found.xp is gpu.xp
    check_equivalent((found, slopes(found, *leaves)), (expected, slopes(expected, *theirs)), 1e-9)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_saturated_draws_score_finite(dtype):
    one = leaf(1, dtype)
    for dist in [
        D.TanhNormal(0, 10 * one),
        D.TanhNormal(0, 10 * one, low=0, high=0.3),
        D.TanhNormal(0, 10 * one, low=1000, high=1002),
        D.RelaxedBernoulli(0.02, logit=-4 * one),
        D.LogitRelaxedBernoulli(0.02, logit=-4 * one),
        D.RelaxedOneHotCategorical(0.02 * one, logit=list(range(-9, 1))),
        D.ExpRelaxedOneHotCategorical(0.02 * one, logit=list(range(-9, 1))),
        D.LogisticNormal([0, 0, 0], 100 * one),
    ]:
        x, log_prob = dist.sample_and_log_prob(300, rng())
        assert dist.domain.check(x).all(), dist
        assert np.isfinite(host(log_prob)).all(), dist
        assert np.isfinite(host(dist.log_prob(x))).all(), dist
        assert np.isfinite(slopes(log_prob, one, upstream=1e-4)).all(), dist


@pytest.mark.parametrize("bounds", [(), (0, 2)])
def test_a_saturated_policy_is_scored_exactly_and_pulled_back(bounds):
    loc, scale = leaf([30, -30]), leaf(2)
    dist = D.TanhNormal(loc, scale, *bounds)
    x, log_prob = dist.sample_and_log_prob((), rng())
    noise = host(D.Normal(0, 1).sample(2, rng()))
    log_slope = [2 * mpmath.log(mpmath.sech(float(u))) for u in host(loc) + 2 * noise]
    expected = stats.norm(0, 2).logpdf(2 * noise) - np.array(log_slope, float)
    check_equivalent(log_prob, np.float32(expected), rtol=1e-6)
    by_loc, by_scale = slopes(log_prob, loc, scale)
    check_equivalent([by_loc, by_scale], [np.float32([2, -2]), 2 * noise @ by_loc / 2 - 1], 1e-5)
    assert np.isfinite(np.hstack(slopes(dist.log_prob(x), loc, scale))).all()
    assert x.rank == log_prob.rank == 1  # one node each


def test_tanh_normal_tails_and_kl():
    dist = D.TanhNormal(np.array(0.3), 0.5, high=3)
    q = np.array([1e-12, 0.4, 0.99])
    x = 1 + 2 * np.tanh(stats.norm(0.3, 0.5).ppf(q))
    check_equivalent(
        (dist.icdf(q), dist.cdf(x), dist.log_survival_function(x)), (x, q, np.log1p(-q))
    )
    check_equivalent(dist.median, dist.icdf(0.5))
    assert host(dist.log_prob([-1, 3])).tolist() == [-np.inf] * 2
    assert (D.TanhNormal(0, 1).low.item(), D.TanhNormal(0, 1).high.item()) == (-1, 1)

    other = D.TanhNormal(-0.2, log_scale=0, low=-1, high=3)
    nodes, weights = special.roots_hermitenorm(20)
    x = 1 + 2 * np.tanh(0.3 + 0.5 * nodes)
    average = np.average(
        host(dist.log_prob(x) - other._matched_to(dist).log_prob(x)), weights=weights
    )
    assert chainprob.kl_divergence(dist, other).item() == pytest.approx(average, rel=1e-9)
    with pytest.raises(NotImplementedError, match="equal bounds"):
        chainprob.kl_divergence(dist, D.TanhNormal(0, 1))
    with pytest.raises(ValueError, match="low must be below high"):
        D.TanhNormal(0, 1, low=2)


def test_logistic_normal_shapes_and_kl():
    p, q = D.LogisticNormal(np.zeros((4, 1)), [1, 1]), D.LogisticNormal([1, 2], 1)
    assert (p.batch_shape, p.event_shape, D.LogisticNormal(0, 1).event_shape) == ((4,), (3,), (2,))
    check_equivalent(chainprob.kl_divergence(p, q), np.full(4, 2.5))
    with pytest.raises(ValueError, match=r"loc \(2,\), scale \(3,\)"):
        D.LogisticNormal([0, 0], [1, 1, 1])


@pytest.mark.parametrize("family", [D.RelaxedOneHotCategorical, D.ExpRelaxedOneHotCategorical])
def test_a_masked_class_is_left_out(family):
    logit = leaf([0.3, -np.inf, 1], float)
    dist, without = family(0.8, logit=logit), family(0.8, logit=np.array([0.3, 1]))
    x, log_prob = dist.sample_and_log_prob(4, rng())
    assert (host(x)[:, 1] == (0 if family is D.RelaxedOneHotCategorical else -np.inf)).all()
    for found in (log_prob, dist.log_prob(x)):
        check_equivalent(found, without.log_prob(x[:, ::2]))
        (gradient,) = slopes(found, logit)
        assert np.isfinite(gradient).all()
        assert gradient[1] == 0
    assert dist.log_prob(family(1, logit=np.zeros(3)).sample()).item() == -np.inf


@pytest.mark.parametrize(
    ("family", "ends"), [(D.RelaxedBernoulli, [0, 1]), (D.LogitRelaxedBernoulli, [-np.inf, np.inf])]
)
def test_a_certain_outcome_is_a_point_mass(family, ends):
    p, temperature = leaf([0, 1]), leaf(0.5)
    dist = family(temperature, p)
    x, log_prob = dist.sample_and_log_prob()
    assert host(x).tolist() == ends
    assert host(log_prob).tolist() == host(dist.log_prob(x)).tolist() == [0, 0]
    assert (host(dist.log_prob([ends[::-1], [0.5, 0.5]])) == -np.inf).all()
    assert np.isfinite(
        np.hstack(slopes(x, p, temperature) + slopes(log_prob, p, temperature))
    ).all()


@pytest.mark.parametrize(
    "device", ["numpy", "double", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_straight_through_one_hot_draws(device):
    logit = leaf(np.log([2, 3, 5]), float, device)
    x = D.OneHotCategoricalStraightThrough(logit=logit).rsample(
        3000, device.xp.random.default_rng(0)
    )
    assert np.isin(host(x), [0, 1]).all()
    assert (host(x).sum(1) == 1).all()
    assert host(x).mean(0) == pytest.approx([0.2, 0.3, 0.5], abs=0.03)
    expected = 0.2 * (np.array([1, 0, 0]) - [0.2, 0.3, 0.5])
    check_equivalent(slopes(x, logit, upstream=[1 / 3000, 0, 0]), [expected], rtol=1e-9)


@pytest.mark.parametrize("family", [D.RelaxedBernoulli, D.RelaxedOneHotCategorical])
def test_rounded_relaxed_draws_keep_the_relaxed_gradient(family):
    p = leaf([0.2, 0.3, 0.5], float)
    dist = family(0.7, p)
    hard, soft = dist.sample_straight_through(3000, rng()), dist.sample(3000, rng())
    threshold = host(soft).max(-1, keepdims=True) if dist.event_shape else 0.5
    check_equivalent(hard, (host(soft) >= threshold).astype(float), rtol=0)
    assert host(hard).mean(0) == pytest.approx(host(p), abs=0.03)
    check_equivalent(*(slopes(x, p, upstream=[1, 2, 4]) for x in (hard, soft)), rtol=1e-9)


@pytest.mark.parametrize("name", ["TanhNormal-bounds", "RelaxedOneHotCategorical"])
def test_second_order_gradients_of_a_scored_draw(name):
    family, parameters, _ = ROWS[name]
    arrays = {key: np.array(value, float) for key, value in parameters.items()}
    check_grads(lambda given: family(**given).sample_and_log_prob(2, rng()), arrays, order=2)


def test_a_subclass_with_its_own_density_scores_its_draws_with_it():
    class Tempered(D.TanhNormal):
        def log_prob(self, x):
            return 0.5 * super().log_prob(x)

    with chainer.no_backprop_mode():
        x, log_prob = Tempered(0, 1).sample_and_log_prob(3)
    check_equivalent(log_prob, 0.5 * D.TanhNormal(0, 1).log_prob(x))
