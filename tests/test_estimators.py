"""Each estimator against the exact value and gradient of a model small enough to solve.

A batch of identical problems gives independent replicates in one call, and so a standard error.
"""

import itertools

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import chainprob.distributions as D
from chainprob import Distribution, links, transforms
from chainprob import estimators as E

from support.links import plain_numpy  # noqa: F401

REPLICATES = 20000


def slopes(f, point, step=1e-4):
    return np.array([(f(point + e) - f(point - e)) / (2 * step) for e in step * np.eye(len(point))])


def assert_mean_is(draws, exact):
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - exact) <= 4.5 * error + 1e-6)
    assert np.all(error < 0.03), "too noisy to tell right from wrong"


def replicates(estimate, point, count=REPLICATES):
    theta = chainer.Variable(np.tile(np.array(point, float), (count, 1)))
    value = estimate(theta, np.random.default_rng(0))
    assert value.shape == (count,)
    return value.array, chainer.grad([F.sum(value)], [theta])[0].array


def assert_unbiased(estimate, exact, point):
    values, gradients = replicates(estimate, point)
    assert_mean_is(values, exact(np.array(point, float)))
    assert_mean_is(gradients, slopes(exact, np.array(point, float)))


def integral(f, low=-15, high=15):
    return integrate.fixed_quad(f, low, high, n=400)[0]


# Three classes: theta holds q's logits, then a parameter of the model.
POINT = [0.3, -0.5, 0.1, 0.7]
PRIOR = np.log([0.2, 0.5, 0.3])
LIKELIHOOD = np.array([-0.9, -1.4, -2.9])


def class_log_joint(theta):
    return lambda z: PRIOR[z.array] + F.broadcast_to(theta[:, 3], z.shape) * LIKELIHOOD[z.array]


def exact_class_bound(theta, count):
    log_q = special.log_softmax(theta[:3])
    log_weight = PRIOR + LIKELIHOOD * theta[3] - log_q
    return sum(
        np.exp(log_q[z].sum()) * (special.logsumexp(log_weight[z]) - np.log(count))
        for z in map(list, itertools.product(range(3), repeat=count))
    )


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("bound", [E.elbo, E.importance_weighted_bound])
def test_discrete_bounds_match_enumeration(bound, count):
    assert_unbiased(
        lambda t, rng: bound(class_log_joint(t), D.Categorical(logit=t[:, :3]), count, rng),
        lambda t: exact_class_bound(t, 1 if bound is E.elbo else count),
        POINT,
    )


def gaussian_log_joint(prior_mean):
    return lambda z: D.Normal(prior_mean, 1).log_prob(z) + D.Normal(z, 1).log_prob(1.5)


def exact_gaussian_bound(theta, count):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    z = theta[0] + theta[1] * nodes
    log_weight = stats.norm.logpdf([z - theta[2], z - 1.5]).sum(0) - stats.norm.logpdf(
        z, *theta[:2]
    )
    weights /= weights.sum()
    if count == 1:
        return weights @ log_weight
    return weights @ np.logaddexp.outer(log_weight, log_weight) @ weights - np.log(2)


@pytest.mark.parametrize("gradient", ["auto", "pathwise", "score"])
@pytest.mark.parametrize("bound", [E.elbo, E.importance_weighted_bound])
def test_gaussian_bounds_match_quadrature(bound, gradient):
    def estimate(t, rng):
        q = D.Normal(t[:, 0], t[:, 1])
        return bound(gaussian_log_joint(t[:, 2]), q, 2, rng, gradient=gradient)

    count = 1 if bound is E.elbo else 2
    assert_unbiased(estimate, lambda t: exact_gaussian_bound(t, count), [0.2, 0.9, -0.3])


def test_kl_with_no_closed_form():
    def exact(t):
        p, q = stats.gumbel_r(t[0], t[1]), stats.t(t[2])
        return integral(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -5, 30)

    assert_unbiased(
        lambda t, rng: E.monte_carlo_kl(D.Gumbel(t[:, 0], t[:, 1]), D.StudentT(t[:, 2]), 3, rng),
        exact,
        [0.3, 0.8, 4],
    )


def test_kl_of_counts():
    def exact(t):
        p, q, k = stats.poisson(t[0]), stats.nbinom(3, t[1]), np.arange(60)
        return p.pmf(k) @ (p.logpmf(k) - q.logpmf(k))

    def estimate(t, rng):
        return E.monte_carlo_kl(D.Poisson(t[:, 0]), D.NegativeBinomial(3, t[:, 1]), 3, rng)

    assert_unbiased(estimate, exact, [2.5, 0.4])


def test_entropy_of_a_mixture_reaches_its_weights():
    def exact(t):
        weight = special.expit(t[1] - t[0])
        return integral(
            lambda x: special.entr(
                (1 - weight) * stats.norm.pdf(x, t[2]) + weight * stats.norm.pdf(x, t[3])
            )
        )

    def estimate(t, rng):
        q = D.MixtureSameFamily(D.Categorical(logit=t[:, :2]), D.Normal(t[:, 2:], 1))
        return E.monte_carlo_entropy(q, 4, rng)

    assert_unbiased(estimate, exact, [0.5, -0.5, -1, 2])


def test_entropy_of_a_censored_normal_counts_the_jump_at_its_bound():
    def exact(t):
        normal = stats.norm(*t)
        return special.entr(normal.cdf(0)) + integral(lambda x: special.entr(normal.pdf(x)), 0)

    def estimate(t, rng):
        return E.monte_carlo_entropy(D.Censored(D.Normal(t[:, 0], t[:, 1]), low=0), 4, rng)

    assert_unbiased(estimate, exact, [1.0, 0.8])


def test_a_censored_bound_is_fine_pathwise_where_the_density_is_not_used():
    def estimate(t, rng):
        return E.expectation(lambda x: x, D.Censored(D.Normal(0, 1), low=t[:, 0]), 2, rng)

    assert_unbiased(estimate, lambda t: t[0] * stats.norm.cdf(t[0]) + stats.norm.pdf(t[0]), [0.3])


def test_an_inverse_autoregressive_flow_as_q():
    flow = links.Flow(1, links.MaskedAutoregressive(1, (), dtype=np.float64).inv)
    p = D.Independent(D.Normal(np.ones(1), 2), 1)
    E.monte_carlo_kl(flow(), p, 40000, np.random.default_rng(0)).backward()
    # The bias holds minus the mean and minus the logarithm of the scale.
    bias = dict(flow.namedparams())["/transforms/0/base/network/0/b"]
    np.testing.assert_allclose(bias.grad, [0.25, 0.75], atol=4.5 * 0.5 / 200)


def test_a_moving_support_is_fine_pathwise():
    assert_unbiased(
        lambda t, rng: E.expectation(F.square, D.Uniform(low=t[:, 0], high=t[:, 1]), 2, rng),
        lambda t: (t[1] ** 3 - t[0] ** 3) / (3 * (t[1] - t[0])),
        [-1, 2],
    )


def test_a_step_function_by_the_score():
    def estimate(t, rng):
        q = D.Normal(t[:, 0], t[:, 1])
        return E.expectation(lambda x: x.array > 0, q, 4, rng, gradient="score")

    assert_unbiased(estimate, lambda t: stats.norm.cdf(t[0] / t[1]), [0.4, 1.2])


class HalfDetached(Distribution):
    """A Normal whose samples pass on the gradient of loc, but not of scale."""

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale

    def sample_n(self, n):
        return self.loc + self.scale.array * np.random.standard_normal((n, *self.loc.shape))

    def log_prob(self, x):
        return D.Normal(self.loc, self.scale).log_prob(x)


class Reparametrised(HalfDetached):
    def sample_n(self, n):
        return self.loc + self.scale * np.random.standard_normal((n, *self.loc.shape))


@pytest.mark.parametrize(
    ("family", "exact"),
    [
        (HalfDetached, lambda t: t @ t),
        (Reparametrised, lambda t: t @ t),
        (chainer.distributions.Normal, lambda t: t @ t),
        (chainer.distributions.Gamma, lambda t: t[0] * (t[0] + 1) * t[1] ** 2),
        (
            lambda a, b: chainer.distributions.Beta(a, b + 1),
            lambda t: stats.beta(t[0], t[1] + 1).moment(2),
        ),
        (
            lambda a, b: chainer.distributions.Uniform(loc=a, scale=b),
            lambda t: stats.uniform(*t).moment(2),
        ),
        (lambda a, b: D.Independent(HalfDetached(a, b), 0), lambda t: t @ t),
        (
            lambda a, b: D.TransformedDistribution(HalfDetached(a, b), transforms.Affine(0, -1)),
            lambda t: t @ t,
        ),
    ],
)
def test_classes_that_do_not_say_whether_they_are_pathwise(family, exact):
    assert_unbiased(
        lambda t, rng: E.expectation(F.square, family(t[:, 0], t[:, 1]), 8, rng), exact, [1.2, 0.4]
    )


def test_a_users_reparametrised_class_is_differentiated_pathwise():
    loc = chainer.Variable(np.zeros(()))
    E.expectation(lambda x: x, Reparametrised(loc, F.exp(loc) * 0 + 1), 3).backward()
    assert loc.grad == pytest.approx(1)


def test_straight_through_samples_get_the_unbiased_gradient():
    cost = np.array([1.0, -2, 0.5])

    def estimate(t, rng):
        q = D.OneHotCategoricalStraightThrough(logit=t)
        return E.expectation(lambda x: F.sum(x * cost, axis=-1) ** 2, q, 4, rng)

    assert_unbiased(estimate, lambda t: special.softmax(t) @ cost**2, POINT[:3])


REWARD = np.array([10.0, 12, 9])


def surrogate(baseline):
    def estimate(t, rng):
        q = D.Categorical(logit=t[:, :3])
        action = q.sample(32, rng)
        value = REWARD[action.array] * t[:, 3]
        return E.score_function_surrogate(value, q.log_prob(action), baseline)

    return estimate


@pytest.mark.parametrize("baseline", ["leave_one_out", None, 7])
def test_surrogate(baseline):
    assert_unbiased(surrogate(baseline), lambda t: special.softmax(t[:3]) @ REWARD * t[3], POINT)


def test_baselines_cut_the_variance():
    spread = [replicates(surrogate(b), POINT, 500)[1][:, 0].std() for b in ("leave_one_out", None)]
    assert spread[0] < spread[1] / 5

    def bound(shift):
        return lambda t, rng: E.importance_weighted_bound(
            lambda z: class_log_joint(t)(z) + shift, D.Categorical(logit=t[:, :3]), 4, rng
        )

    np.testing.assert_allclose(*(replicates(bound(s), POINT, 50)[1] for s in (0, -500)), atol=1e-9)


def test_the_exact_posterior_leaves_no_noise():
    logit = chainer.Variable(PRIOR.copy())
    E.elbo(lambda z: PRIOR[z.array] - 3, D.Categorical(logit=logit), 5).backward()
    np.testing.assert_allclose(logit.grad, 0, atol=1e-12)


@given(
    st.lists(st.tuples(st.floats(-50, 50), st.floats(-9, 0)), min_size=2, max_size=6).map(np.array)
)
def test_surrogate_is_the_mean_with_the_leave_one_out_gradient(pairs):
    value, log_prob = map(chainer.Variable, pairs.T)
    result = E.score_function_surrogate(value, log_prob)
    result.backward()
    others = [np.delete(value.array, k).mean() for k in range(len(pairs))]
    assert result.item() == pytest.approx(value.array.mean(), abs=1e-12)
    np.testing.assert_allclose(log_prob.grad, (value.array - others) / len(pairs), atol=1e-12)
    np.testing.assert_allclose(value.grad, 1 / len(pairs))


@pytest.mark.parametrize("bound", [E.elbo, E.importance_weighted_bound])
def test_second_derivatives_are_unbiased(bound):
    theta = chainer.Variable(np.tile(POINT, (REPLICATES, 1)))
    q = D.Categorical(logit=theta[:, :3])
    value = bound(class_log_joint(theta), q, 3, np.random.default_rng(0))
    (first,) = chainer.grad([F.sum(value)], [theta], enable_double_backprop=True)
    (second,) = chainer.grad([F.sum(first[:, 0])], [theta])
    count = 1 if bound is E.elbo else 3
    exact = slopes(
        lambda u: slopes(lambda t: exact_class_bound(t, count), u)[0], np.array(POINT), 1e-3
    )
    assert_mean_is(second.array, exact)


def test_a_result_that_sums_the_batch_is_credited_to_all_of_it():
    def estimate(t, rng):
        return E.expectation(lambda x: x.array.prod(axis=-1), D.Bernoulli(t), 4, rng)

    assert_unbiased(estimate, np.prod, [0.3, 0.6])
    q, p = D.Normal(np.zeros((4, 2)), 1), D.Independent(D.Normal(np.ones(2), 2), 1)
    results = [E.elbo(p.log_prob, d, 3, np.random.default_rng(0)) for d in (q, D.Independent(q, 1))]
    np.testing.assert_allclose(results[0].array, results[1].array)


def test_a_result_may_have_axes_of_its_own():
    logit = chainer.Variable(np.zeros(3))
    q = D.Categorical(logit=logit)
    shares = E.expectation(lambda x: np.eye(3)[x.array], q, 40000, np.random.default_rng(0))
    shares[0].backward()
    np.testing.assert_allclose(logit.grad, np.array([2, -1, -1]) / 9, atol=4.5 * 0.5 / 200)


def test_kl_broadcasts_the_batches():
    p, q = D.Normal([0, 1], 1), D.Normal(np.array([[0.0], [0.5], [1]]), 1)
    kl = E.monte_carlo_kl(p, q, 40000, np.random.default_rng(0))
    assert kl.dtype == np.float64
    np.testing.assert_allclose(kl.array, [[0, 0.5], [0.125, 0.125], [0.5, 0]], atol=4.5 / 200)


def test_impossible_draws_breed_no_nan():
    logit = chainer.Variable(np.zeros(3))
    q, p = D.Categorical(logit=logit), D.Categorical(np.array([0.5, 0.5, 0]))
    rng = np.random.default_rng(0)
    results = [
        E.monte_carlo_kl(q, p, 50, rng),
        E.elbo(p.log_prob, q, 50, rng),
        F.min(E.importance_weighted_bound(p.log_prob, q.expand(50), 2, rng)),
        E.importance_weighted_bound(p.log_prob, q, 50, rng),
    ]
    assert [result.item() for result in results[:3]] == [np.inf, -np.inf, -np.inf]
    assert abs(results[3].item()) < 0.5
    assert all(np.isfinite(chainer.grad([result], [logit])[0].array).all() for result in results)


def test_the_baseline_of_a_dominant_weight_is_the_bound_of_the_others():
    logit = chainer.Variable(np.zeros(()))
    q, log_p = D.Bernoulli(logit=logit), np.array([0, -900.0, -901])
    x = q.sample(3, np.random.default_rng(0)).array
    E.importance_weighted_bound(lambda _: log_p, q, 3, np.random.default_rng(0)).backward()
    others = [special.logsumexp(np.delete(log_p, k)) - np.log(2) for k in range(3)]
    factor = -np.log(3) - np.array(others) - special.softmax(log_p)
    assert logit.grad == pytest.approx(factor @ (x - 0.5))


def test_a_variational_gamma_finds_the_conjugate_posterior():
    link, counts = chainer.Link(), np.array([3, 5, 4, 6, 2])
    with link.init_scope():
        link.log_k, link.log_mean = chainer.Parameter(np.ones(())), chainer.Parameter(np.ones(()))
    optimizer, rng = chainer.optimizers.Adam(beta2=0.9).setup(link), np.random.default_rng(0)

    def log_joint(rate):
        return D.Gamma(np.array(2.0), 1).log_prob(rate) + F.sum(
            D.Poisson(rate[:, None]).log_prob(counts), 1
        )

    def posterior():
        return D.Gamma(F.exp(link.log_k), F.exp(link.log_mean - link.log_k))

    for alpha in np.geomspace(0.2, 0.003, 120):
        optimizer.alpha = alpha
        optimizer.update(lambda: -E.elbo(log_joint, posterior(), 300, rng))
    assert (posterior().k.item(), posterior().theta.item()) == pytest.approx((22, 1 / 6), rel=0.05)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_results_take_the_dtype_of_q(dtype):
    q = D.Bernoulli(logit=chainer.Variable(np.zeros((), dtype)))
    results = [
        E.expectation(lambda x: 3000.0 + x.array, q, 500),
        E.elbo(lambda x: -1.0 * x.array, q, 2),
        E.importance_weighted_bound(lambda x: -1.0 * x.array, q, 2),
        E.monte_carlo_kl(q, D.Bernoulli(0.3), 2),
        E.monte_carlo_entropy(q),
    ]
    assert all(result.dtype == dtype and np.isfinite(result.array) for result in results)
    with chainer.no_backprop_mode():
        assert E.expectation(lambda x: 1.0 * x.array, q, 2).dtype == dtype


def test_on_a_gpu(gpu):
    logit = chainer.Variable(gpu.send(np.zeros(())))
    q, log_p = D.Bernoulli(logit=logit), np.array([0.5, -1, 2])
    x = chainer.backends.cuda.to_cpu(q.sample(3, gpu.xp.random.default_rng(0)).array)
    others = np.array([np.delete(log_p, k) for k in range(3)])
    bound = special.logsumexp(log_p) - np.log(3)
    gain = bound - special.logsumexp(others, axis=1) + np.log(2) - special.softmax(log_p)
    for estimator, value, factor in [
        (E.elbo, log_p.mean(), (log_p - others.mean(axis=1)) / 3),
        (E.importance_weighted_bound, bound, gain),
    ]:
        result = estimator(lambda _: gpu.send(log_p), q, 3, gpu.xp.random.default_rng(0))
        logit.cleargrad()
        result.backward()
        found = [chainer.backends.cuda.to_cpu(array) for array in (result.array, logit.grad)]
        np.testing.assert_allclose(found, [value + np.log(2), factor @ (x - 0.5)])


def trained(*values):
    return chainer.Variable(np.array(values, float))


def mixed(components):
    return D.MixtureSameFamily(D.Categorical(logit=trained(0, 0)), components)


@pytest.mark.parametrize(
    ("make", "edge"),
    [
        (lambda: mixed(D.Uniform(low=0, high=trained(1, 2))), "Uniform's high"),
        (lambda: mixed(D.Pareto(trained(1, 2), 3)), "Pareto's scale"),
        (lambda: D.Censored(D.Normal(np.zeros(1), 1), low=trained(0)), "Censored's low"),
        (lambda: mixed(D.Truncated(D.Normal(np.zeros(2), 1), trained(0, 1))), "Truncated's low"),
        (
            lambda: D.TransformedDistribution(
                mixed(D.Exponential(np.ones(2))), transforms.Affine(trained(1), 1)
            ),
            "transforms",
        ),
    ],
)
def test_refuses_a_score_function_that_would_be_biased(make, edge):
    with pytest.raises(NotImplementedError, match=f"{edge}.*edge of the support"):
        E.monte_carlo_entropy(make(), 2)
    with chainer.no_backprop_mode():
        assert np.isfinite(E.monte_carlo_entropy(make(), 2).array).all()


Q = D.Normal(trained(0, 0), 1)
LOG_Q = trained(-1, -2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: E.elbo(Q.log_prob, Q, 0), ValueError, "elbo: num_samples must be at least 1"),
        (lambda: E.elbo(Q.log_prob, Q, 1.5), TypeError, "must be an int"),
        (lambda: E.elbo(Q.log_prob, Q, gradient="best"), ValueError, "gradient must be"),
        (lambda: E.elbo(Q, Q), TypeError, "such as its log_prob"),
        (lambda: E.elbo(Q, Q.log_prob), TypeError, "q must be a distribution"),
        (lambda: E.elbo(F.sum, Q, 3), ValueError, r"shape \(\) .* \(3, 2\)"),
        (lambda: E.elbo(lambda z: z[0], Q, 3), ValueError, r"shape \(2,\) .* \(3, 2\)"),
        (lambda: E.elbo(lambda z: z[..., None], Q, 3), ValueError, "sum the terms"),
        (lambda: E.monte_carlo_kl(Q, D.Independent(Q, 1)), ValueError, r"\(\) but q has \(2,\)"),
        (lambda: E.monte_carlo_kl(Q, D.Normal([0, 0, 0], 1)), ValueError, "do not broadcast"),
        (
            lambda: E.monte_carlo_entropy(D.Poisson(trained(1)), gradient="pathwise"),
            NotImplementedError,
            "Poisson has no unbiased pathwise gradient",
        ),
        (lambda: E.score_function_surrogate([1], LOG_Q[:1]), ValueError, "at least 2 draws"),
        (lambda: E.score_function_surrogate(1, LOG_Q), ValueError, "first axis"),
        (lambda: E.score_function_surrogate([1, 2, 3], LOG_Q), ValueError, r"\(3,\) .* \(2,\)"),
        (lambda: E.score_function_surrogate([1, 2], LOG_Q.array), TypeError, "float Variable"),
        (lambda: E.score_function_surrogate([1, 2], LOG_Q, "mean"), ValueError, "not 'mean'"),
        (lambda: E.score_function_surrogate([1, 2], LOG_Q, [[1], [2]]), ValueError, "is larger"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
