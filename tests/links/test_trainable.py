"""Trainable families and heads."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import chainprob.distributions as D
from chainprob import Distribution, constraints, transforms
from chainprob.links import DistributionHead, Trainable
from chainprob.testing import check_grads

from support.links import plain_numpy, shaken  # noqa: F401

COVARIANCE = np.array([[2, 0.5], [0.5, 1]])
STARTS = {
    constraints.simplex: [0.2, 0.3, 0.5],
    constraints.logits: [0.2, -1, 0.5],
    constraints.unit_vector: [0.6, 0, 0.8],
    constraints.increasing: [-1.0, 0.5],
    constraints.positive_definite: COVARIANCE,
    constraints.lower_cholesky: np.linalg.cholesky(COVARIANCE),
}
ARGUMENTS = """
    Bernoulli p; Bernoulli logit; Beta a b; BetaBinomial n a b; Binomial n p; Categorical p;
    Categorical logit; Cauchy loc scale; Chisquare k; ContinuousBernoulli p; Dirichlet alpha;
    DirichletMultinomial n alpha; Exponential lam; FisherSnedecor df1 df2; Gamma k theta;
    GeneralizedPareto loc scale concentration; Geometric p; Geometric logit; Gumbel loc scale;
    HalfCauchy scale; HalfNormal scale; InverseGamma k scale; InverseWishart df scale_matrix;
    Kumaraswamy a b; LKJCholesky dim concentration; Laplace loc scale; LogNormal mu sigma;
    Logistic loc scale; LowRankMultivariateNormal loc cov_factor cov_diag;
    MatrixNormal loc row_covariance column_scale_tril; Multinomial n p;
    MultivariateNormal loc precision_matrix; MultivariateNormal loc scale_tril;
    MultivariateStudentT df loc scale_matrix; NegativeBinomial n p; Normal loc scale;
    Normal loc log_scale; OneHotCategorical p; OrderedLogistic predictor cutpoints;
    Pareto scale alpha; Poisson lam; StudentT df loc scale; TruncatedNormal loc scale low high;
    Uniform low high; Uniform loc scale; VonMises loc concentration; Weibull k scale;
    Wishart df scale_tril; TanhNormal loc scale low high; LogisticNormal loc scale;
    RelaxedBernoulli temperature p; RelaxedOneHotCategorical temperature logit;
    VonMisesFisher loc concentration; LKJ dim concentration; ZeroSumNormal scale size;
    GaussianRandomWalk scale num_steps; PlackettLuce logit;
    AsymmetricLaplace loc scale asymmetry; GeneralizedExtremeValue loc scale concentration;
    GeneralizedNormal loc scale power; Gompertz concentration scale; LogLogistic k scale;
    InverseGaussian mean concentration; Skellam lam1 lam2; SkewNormal skew loc scale;
    Triangular low peak high; Tweedie mean dispersion power
"""
NUMBERS = {"n": 4, "size": 3, "num_steps": 3, "dim": 3, "df": 3.5}
NUMBERS |= {"peak": 0.6, "high": 0.9, "power": 1.5}
FAMILIES = [" ".join(row.split()) for row in ARGUMENTS.split(";")]


def initial_values(row):
    name, *arguments = row.split()
    family, values = getattr(D, name), {}
    for argument in arguments:
        values[argument] = NUMBERS.get(argument)
        if values[argument] is None:
            allowed = family.arg_constraints[argument]
            values[argument] = np.array(STARTS.get(allowed, np.full([2] * allowed.event_ndim, 0.4)))
    return family, values


def names(link):
    return [name for name, _ in link.namedparams()]


@pytest.mark.parametrize("row", FAMILIES)
def test_every_family_starts_where_told_and_stays_valid(row):
    family, values = initial_values(row)
    link, plain = Trainable(family, **values), family(**values)
    x = plain.sample(3, np.random.default_rng(0)).array
    log_prob = link().log_prob(x)
    assert type(link()) is family
    np.testing.assert_allclose(log_prob.array, plain.log_prob(x).array, atol=1e-10)
    trained = [k for k in values if k in family.arg_constraints]
    settings = () if family is D.Uniform else ("low", "high", "temperature")
    trained = [k for k in trained if not (family.arg_constraints[k].discrete or k in settings)]
    assert names(link) == sorted(f"/raw_{name}" for name in trained)
    F.sum(log_prob).backward()
    assert all(np.isfinite(parameter.grad).all() for parameter in link.params())
    for seed in range(3):
        d = shaken(link, 1.2, seed)()  # the constructor checks every constraint
        assert np.isfinite(d.log_prob(d.sample(rng=np.random.default_rng(0))).array)


@pytest.mark.parametrize("row", FAMILIES)
def test_every_family_has_a_head(row):
    np.random.seed(0)
    family, values = initial_values(row)
    head, plain = DistributionHead(family, **values), family(**values)
    h = np.array([[[0.0, 0], [0.1, -0.2], [-0.3, 0.1]]])
    d = head(h)
    assert (d.batch_shape, d.event_shape) == ((1, 3), plain.event_shape)
    x = d.sample(rng=np.random.default_rng(0)).array
    log_prob = d.log_prob(x).array[0]
    assert log_prob[0] == pytest.approx(plain.log_prob(x[0, 0]).item())
    assert log_prob[2] == pytest.approx(head(h[0, 2]).log_prob(x[0, 2]).item())
    assert log_prob[2] != plain.log_prob(x[0, 2]).item()


def test_a_peak_stays_between_bounds_that_are_trained_too():
    link = Trainable(D.Triangular, 0, [1, 3], 4, free=("low", "high"))
    np.testing.assert_allclose(link().mode.array, [1, 3], 1e-6)
    for seed in range(5):
        d = shaken(link, 3, seed)()
        assert ((d.low.array < d.peak.array) & (d.peak.array < d.high.array)).all()
    with pytest.raises(ValueError, match="peak must start strictly between low and high"):
        Trainable(D.Triangular, 0, 0, 4)


def fit(link, loss, steps=150):
    optimizer = chainer.optimizers.Adam(beta1=0.8, beta2=0.9).setup(link)
    for alpha in np.geomspace(0.2, 0.002, steps):
        optimizer.alpha = alpha
        optimizer.update(loss)


def test_reaches_the_maximum_likelihood():
    x = np.random.default_rng(0).multivariate_normal([1, -1], COVARIANCE, 50)
    link = Trainable(D.MultivariateNormal, np.zeros(2), np.eye(2))
    fit(link, lambda: -F.sum(link().log_prob(x)))
    np.testing.assert_allclose(link().mean.array, x.mean(0), atol=0.01)
    np.testing.assert_allclose(link().covariance.array, np.cov(x.T, ddof=0), atol=0.02)


def test_a_head_reaches_least_squares():
    np.random.seed(0)
    h = np.random.normal(size=(50, 1))
    y = 2 * h[:, 0] - 1 + 0.5 * np.random.normal(size=50)
    head = DistributionHead(D.Normal, 0, 1, shared="scale", in_size=1)
    assert names(head) == ["/W_loc", "/raw_loc", "/raw_scale"]
    fit(head, lambda: -F.sum(head(h).log_prob(y)))
    line = np.polyval(np.polyfit(h[:, 0], y, 1), h[:, 0])
    np.testing.assert_allclose(head(h).mean.array, line, atol=0.02)
    assert head(h).scale.item() == pytest.approx(np.std(y - line), abs=0.01)


def test_a_heads_gradients():
    head = shaken(DistributionHead(D.Gamma, np.ones(2), 1, in_size=1))
    check_grads(lambda head, h: head(h).log_prob([1, 2]), head, np.array([[0.3], [-1]]), order=2)


def test_a_head_keeps_the_inputs_axes_apart_from_the_batch():
    head = DistributionHead(D.StudentT, [[3], [4]], np.zeros(2), 1, fixed="df")
    h = np.random.default_rng(0).normal(size=(2, 3))
    assert head(h).batch_shape == (2, 2, 2)
    np.testing.assert_allclose(head(h).variance.array[1], head(h[1]).variance.array)
    assert head(h[:0]).batch_shape == (0, 2, 2)


def test_a_mixture_density_network():
    normals = DistributionHead(D.Normal, [[-1, 0], [1, 2], [0, 0]], 1, initialW=0)
    parts = Trainable(D.Independent, normals, 1)
    mixture = Trainable(
        D.MixtureSameFamily, DistributionHead(D.Categorical, [0.2, 0.3, 0.5], initialW=0), parts
    )
    d = mixture(np.ones((5, 4), np.float32))
    assert (d.batch_shape, d.event_shape) == ((5,), (2,))
    expected = stats.norm.pdf([[-1, 0], [1, 2], [0, 0]]).prod(1) @ [0.2, 0.3, 0.5]
    np.testing.assert_allclose(d.prob([0, 0]).array, expected, rtol=1e-5)


def test_a_head_is_sized_by_a_saved_file(tmp_path):
    first, second = (DistributionHead(D.Poisson, np.ones(2)) for _ in range(2))
    h = np.ones((1, 3))
    expected = first(h).mean.array
    chainer.serializers.save_npz(tmp_path / "head.npz", first)
    chainer.serializers.load_npz(tmp_path / "head.npz", second)
    np.testing.assert_array_equal(second(h).mean.array, expected)


def test_forbidden_transitions_stay_forbidden_under_weight_decay():
    emission = Trainable(D.Normal, [0, 3], 1)
    link = Trainable(D.HiddenMarkovModel, [0, -np.inf], [[0, 0], [-np.inf, 0]], emission)
    optimizer = chainer.optimizers.SGD(0.05).setup(link)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
    x = [0.2, 0.4, -0.1, 0, 2.5, 2.7]
    before = link().log_prob(x).item()
    for _ in range(3):
        optimizer.update(lambda: -link().log_prob(x))
    assert link().log_prob(x).item() > before
    assert link().transition_logit.array[1, 0] == link().initial_logit.array[1] == -np.inf
    assert link(num_steps=4).sample().shape == (4,)


@given(st.floats(-8, 8), st.floats(-8, 8), st.sampled_from([(), "low", "high"]))
def test_bounds_keep_their_order(a, b, fixed):
    link = Trainable(D.Uniform, low=np.array(1.0), high=2, fixed=fixed)
    for parameter, value in zip(link.params(), (a, b), strict=False):
        parameter.array[...] = value
    assert link().low.item() < link().high.item()
    assert not fixed or link().params[fixed].item() == {"low": 1, "high": 2}[fixed]


@pytest.mark.parametrize(
    ("wrapper", "arguments", "own"),
    [
        (D.Truncated, {"low": 0.5, "high": 3}, []),
        (D.Censored, {"high": 3}, []),
        (D.Discretized, {"width": 0.5}, []),
        (D.Masked, {"mask": True}, []),
        (D.ZeroInflated, {"p": 0.3}, ["/raw_p"]),
        (D.Hurdle, {"logit": 0.3}, ["/raw_logit"]),
    ],
)
def test_wrappers_train_their_base_and_not_their_settings(wrapper, arguments, own):
    link = Trainable(wrapper, Trainable(D.Exponential, 2), **arguments)
    assert names(link) == [*own, "/base/raw_lam"]
    log_prob = link().log_prob(1)
    assert log_prob.item() == pytest.approx(
        wrapper(D.Exponential(2), **arguments).log_prob(1).item()
    )
    log_prob.backward()
    assert all(parameter.grad for parameter in link.params())


@pytest.mark.parametrize(
    "make",
    [
        lambda head: head(D.ZeroInflated, head(D.Poisson, [1, 2, 3]), p=0.5),
        lambda head: head(D.ZeroInflated, head(D.Poisson, 1), p=[0.2, 0.3, 0.5]),
        lambda head: head(
            D.MixtureSameFamily,
            head(D.Categorical, np.ones((3, 2), "f") / 2),
            head(D.Poisson, [1, 2]),
        ),
        lambda head: head(
            D.Mixture,
            head(D.Categorical, [0.5, 0.5]),
            [head(D.Poisson, 1), head(D.Poisson, [1, 2, 3])],
        ),
    ],
)
def test_nested_heads_of_different_batch_ranks_line_up(make):
    link, h = make(DistributionHead), [[1, 2], [-3, 0], [4, 4]]
    np.testing.assert_allclose(link(h).mean.array, [link(row).mean.array for row in h], rtol=1e-5)


def test_infinite_bounds_stay_infinite():
    low, high = [-np.inf, 0, -np.inf], [1, np.inf, np.inf]
    link = Trainable(D.TruncatedNormal, 0, 1, low, high, free=["low", "high"])
    assert len(names(link)) == 4
    np.testing.assert_array_equal(link().high.array, [1, np.inf, np.inf])
    d = shaken(link)()
    np.testing.assert_array_equal(np.isinf([d.low.array, d.high.array]), [[1, 0, 1], [0, 1, 1]])
    F.sum(d.log_prob(0.5)).backward()
    assert all(np.isfinite(parameter.grad).all() for parameter in link.params())


class Shifted(Distribution):
    def __init__(self, shift, rate):
        self.shift, self.rate = shift, rate

    def sample_n(self, n):
        return self.shift + D.Exponential(self.rate).sample(n)

    def log_prob(self, x):
        return D.Exponential(self.rate).log_prob(x - self.shift)


def test_other_peoples_classes_and_functions():
    mine = Trainable(Shifted, 1.0, 2.0, constraints={"rate": constraints.positive})
    assert names(mine) == ["/raw_rate"]
    assert mine().log_prob(1.5).item() == pytest.approx(np.log(2) - 1)
    theirs = Trainable(chainer.distributions.Normal, loc=0, scale=2)
    assert theirs.raw_scale.item() == pytest.approx(np.log(2))
    positive = dict.fromkeys(["mean", "k"], constraints.positive)
    by_mean = Trainable(lambda mean, k: D.Gamma(k, mean / k), 3, 2, constraints=positive)
    assert by_mean().mean.item() == pytest.approx(3)


def test_a_transform_or_constraint_of_ones_own():
    chosen = {"scale": transforms.Softplus(), "loc": constraints.Interval(np.array(-1.0), 1)}
    link = Trainable(D.Normal, 0.5, 2, constraints=chosen)
    assert link.raw_scale.item() == pytest.approx(np.log(np.expm1(2)))
    assert link.raw_loc.item() == pytest.approx(np.log(3))
    assert link().loc.dtype == np.float32


def test_arguments_given_at_the_call():
    link = Trainable(D.Binomial, p=0.25)
    np.testing.assert_allclose(link(n=[4, 8]).mean.array, [1, 2], rtol=1e-6)
    assert link(n=4, p=0.5).mean.item() == 2


def test_dtypes():
    assert Trainable(D.Normal, 0, 1)().mean.dtype == np.float32
    assert Trainable(D.Normal, np.zeros(2), 1, fixed="loc").raw_scale.dtype == np.float64
    assert Trainable(D.Normal, np.zeros(2), 1, dtype=np.float16)().mean.dtype == np.float16
    assert Trainable(D.Binomial, np.array([3.0]), 0.5)().mean.dtype == np.float64
    assert Trainable(D.Normal, np.zeros(2), 1, fixed="loc", dtype="f")().mean.dtype == np.float32
    head = DistributionHead(D.Normal, 0, 1, dtype=np.float64)
    assert head(np.ones(2, np.float32)).mean.dtype == np.float64


def test_the_initial_arrays_are_copied():
    loc, scale = np.zeros(2), np.ones(2)
    link = shaken(Trainable(D.Normal, loc, scale, fixed="scale"))
    scale += 1
    assert (loc.tolist(), link().scale.array.tolist()) == ([0, 0], [1, 1])


def parameter():
    return chainer.Parameter(np.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Trainable(D.Normal(0, 1)), TypeError, "not a Normal object"),
        (lambda: Trainable(D.Normal, 0, sigma=1), TypeError, r"Trainable\(Normal\).*'sigma'"),
        (lambda: Trainable(D.Normal, 0, [1, -1]), ValueError, r"scale must hold pos.*index \(1,\)"),
        (lambda: Trainable(D.Normal, np.nan, 1), ValueError, "loc must hold finite"),
        (lambda: Trainable(D.Normal, [0, 0], [1, 1, 1]), ValueError, "do not broadcast"),
        (lambda: Trainable(D.Normal, 0, 1, fixed="sd"), ValueError, "fixed names 'sd'"),
        (lambda: Trainable(D.Normal, 0, 1, constraints={"loc": 3}), TypeError, "a Constraint"),
        (lambda: Trainable(D.Normal, 0, 1, dtype=int), TypeError, "float type"),
        (lambda: Trainable(D.Normal, np.zeros(1), np.ones(1, "f")), TypeError, "one dtype"),
        (lambda: Trainable(D.Normal, 0, 1)(np.ones(2)), TypeError, "takes no input"),
        (lambda: Trainable(D.Bernoulli, 0), ValueError, "p lies on the edge.*fixed='p'"),
        (lambda: Trainable(D.Categorical, [0, 0.5, 0.5]), ValueError, "p lies on the edge"),
        (lambda: Trainable(D.Dirichlet, 1), ValueError, "at least 1 axes"),
        (lambda: Trainable(D.Uniform, low=2, high=1), ValueError, "high must be above low"),
        (lambda: Trainable(D.Uniform, low=[0, 0], high=[1, 1, 1]), ValueError, r"low \(2,\)"),
        (lambda: Trainable(D.Wishart, 0.5, np.eye(2)), ValueError, r"df must hold.*\(1.0, inf"),
        (lambda: Trainable(D.Binomial, 3, 0.5, free="n"), ValueError, "n cannot be trained"),
        (lambda: Trainable(Shifted, 0, 1), ValueError, "nothing to train"),
        (lambda: Trainable(D.Normal, parameter(), 1, fixed="loc"), ValueError, "holds a Param"),
        (
            lambda: Trainable(
                D.Normal, 0, parameter(), constraints={"scale": constraints.positive}
            ),
            ValueError,
            "scale cannot be trained",
        ),
        (
            lambda: Trainable(D.Independent, D.Normal(parameter(), F.exp(parameter())), 1),
            ValueError,
            "distribution/scale was computed from other Variables",
        ),
        (lambda: Trainable(lambda name: name, parameter()), ValueError, "'name' is taken"),
        (DistributionHead(D.Poisson, 1), TypeError, "needs an input"),
        (lambda: DistributionHead(D.Poisson, 1, in_size=2)([1]), ValueError, r"2\), but has \(1,"),
        (lambda: DistributionHead(D.Poisson, 1, shared="lam"), ValueError, "use a Trainable"),
        (lambda: DistributionHead(D.Poisson, 1, shared="k"), ValueError, "shared names 'k'"),
        (
            lambda: DistributionHead(D.HiddenMarkovModel, [0], [[0]], D.Poisson([1])),
            ValueError,
            "taken for time",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
