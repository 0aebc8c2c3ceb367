"""One of everything that a user can save, and the expressions that show it is whole.

Each builder returns an object that holds nothing but chainprob, Chainer and NumPy, so that its
pickle does not depend on these tests. Snapshots are loaded into what ``LINKS`` builds, so an entry
there must never change: add another.
"""

import collections

import chainer
import numpy as np
import scipy.sparse

import chainprob
import chainprob.distributions as D
from chainprob import constraints, links, timeseries
from chainprob import transforms as T
from chainprob.contraction import FactorGraph, GaussianFactor


def variable(*values, dtype=np.float64):
    return chainer.Variable(np.array(values, dtype))


def normal():
    return D.Normal(variable(0.5, 1.5), 2)


def halves():
    return D.Categorical([0.25, 0.75])


def chainers():
    return chainer.distributions.Laplace(variable(0.5, 1.5), variable(1, 2))


def components():
    return (timeseries.level(0.5) + timeseries.seasonal(2, 0)).model(1)


def pushed(*transforms, size=3):
    base = D.Independent(D.Normal(variable(*np.linspace(-0.5, 0.5, size)), 0.5), 1)
    return D.TransformedDistribution(base, transforms)


def moved_on(link):
    """``link``, as if it had been trained a little."""
    rng = np.random.default_rng(0)
    for _, parameter in sorted(link.namedparams(include_uninit=False)):
        parameter.array += (0.2 * rng.normal(size=parameter.shape)).astype(parameter.dtype)
    return link


DISTRIBUTIONS = {
    "plain numbers": lambda: D.Normal(0.1, [1, 2]),
    "float16": lambda: D.Gamma(variable(2, 3, dtype=np.float16), 2),
    "unchecked": lambda: D.Exponential(variable(1, 2), validate_args=False),
    "expanded and indexed": lambda: normal().expand((3, 2))[1:, ::-1],
    "Bernoulli of grey pixels": lambda: D.Bernoulli(logit=variable(-1, 2)),
    "Delta": lambda: D.Delta(variable(1, 2)),
    "TanhNormal with bounds": lambda: D.TanhNormal(variable(0.1), log_scale=-1, low=-2, high=3),
    "LogisticNormal": lambda: D.LogisticNormal(variable(0.1, -0.3), 0.5),
    "LogitRelaxedBernoulli": lambda: D.LogitRelaxedBernoulli(0.7, variable(0.3)),
    "ExpRelaxed": lambda: D.ExpRelaxedOneHotCategorical(0.7, logit=variable(0, 1, 2)),
    "StraightThrough": lambda: D.OneHotCategoricalStraightThrough(variable(0.25, 0.75)),
    "MixtureSameFamily": lambda: D.MixtureSameFamily(halves(), normal()),
    "mixed supports": lambda: D.MixtureSameFamily(halves(), D.Uniform(variable(0, 2), 3)),
    "Mixture": lambda: D.Mixture(halves(), [normal(), D.Exponential(1)]),
    "spike and slab": lambda: D.Mixture(halves(), [D.Delta(0), normal()]),
    "Truncated": lambda: D.Truncated(normal(), 0, 3),
    "Truncated counts": lambda: D.Truncated(D.Poisson(variable(2, 3)), 1, 5)[::-1],
    "Censored": lambda: D.Censored(normal(), high=2),
    "Censored counts": lambda: D.Censored(D.Poisson(variable(2, 3)), 1, 4),
    "Discretized": lambda: D.Discretized(normal(), 0.5, -1, 3),
    "Discretized logistic": lambda: D.Discretized(D.Logistic(variable(0.3), 1), 0.25),
    "ZeroInflated": lambda: D.ZeroInflated(D.Poisson(variable(2, 3)), 0.25),
    "ZeroInflated density": lambda: D.ZeroInflated(normal(), logit=-1),
    "Hurdle": lambda: D.Hurdle(D.Poisson(variable(2, 3)), logit=0.5),
    "Masked": lambda: D.Masked(normal(), [True, False]),
    "wrappers in wrappers": lambda: D.Independent(
        D.Masked(D.Truncated(D.Discretized(normal(), 0.5), -1, 2), True), 1
    ),
    "Chainer's, wrapped": lambda: D.Censored(chainers(), 0, 3),
    "Chainer's, wrapped and indexed": lambda: D.Censored(chainers(), 0, 3)[[1, 1, 0]],
    "Chainer's, joined and expanded": lambda: D.Independent(chainers(), 1).expand(3),
    "transformed": lambda: D.TransformedDistribution(normal(), [T.Exp(), T.Affine(1, -2)]),
    "transformed counts": lambda: D.TransformedDistribution(
        D.Binomial(4, variable(0.4)), T.Affine(0, 0.25)
    ),
    "transformed vectors": lambda: pushed(T.Permute([2, 0, 1]), T.StickBreaking()),
    "transformed simplex": lambda: D.TransformedDistribution(
        D.Dirichlet(variable(2, 3, 4)), T.StickBreaking().inv
    ),
    "CAR on sparse weights": lambda: D.CAR(
        0, variable(0.5), 2, scipy.sparse.csr_matrix([[0, 1, 0], [1, 0, 2], [0, 2, 0]])
    ),
    "copula of a list": lambda: D.GaussianCopula(
        [normal(), D.Exponential(2)], [[1, 0], [0.6, 0.8]]
    ),
    "Empirical vectors": lambda: D.Empirical(
        [[0, 1], [2, 3], [0, 1]], variable(0, 1, 2), event_ndim=1
    ),
    "blocks of states": lambda: D.LinearGaussianSSM(
        ["stationary", D.GaussianNoise(variable([2]))],
        [[0.5, 0], [0, 1]],
        D.GaussianNoise([[1], [0]]),
        [[1, 1]],
        None,
        3,
    ),
    "forecast of components": lambda: components().forecast([1, 3, 2, 5, 4], 2),
    "components": lambda: timeseries.arma(variable(0.5), [0.25]).model(0.5, 3),
    "padded CRF": lambda: D.LinearChainCRF(np.eye(3, 2), [[0, 1], [-np.inf, 0]], [3, 2]),
    "folded": lambda: D.TransformedDistribution(normal(), T.Abs()),
    "flow": lambda: moved_on(LINKS["Flow"]()).forward(),
    "emissions with their own supports": lambda: D.HiddenMarkovModel(
        [0, 1], [[1, 0], [0, 1]], D.Uniform(variable(0, 1), 3), 3
    ),
}

TRANSFORMS = {
    "Abs": T.Abs,
    "Affine": lambda: T.Affine(variable(1, 2, 3), -2),
    "Exp": T.Exp,
    "Power": lambda: T.Power(1.5),
    "Sigmoid": T.Sigmoid,
    "Softplus": T.Softplus,
    "Tanh": T.Tanh,
    "Cdf": lambda: T.Cdf(D.Logistic(variable(0.5), 2)),
    "Compose": lambda: T.Compose([T.Affine(0, 2), T.Tanh()]),
    "Independent": lambda: T.Independent(T.Exp(), 1),
    "Cat": lambda: T.Cat([T.Exp(), T.Tanh()], lengths=[1, 2]),
    "Stack": lambda: T.Stack([T.Exp(), T.Tanh(), T.Affine(1, 2)]),
    "Permute": lambda: T.Permute([2, 0, 1]),
    "Reshape": lambda: T.Reshape((3,), (3, 1)),
    "SinhArcsinh": lambda: T.SinhArcsinh(variable(0.5), 1.5),
    "StationaryAR": T.StationaryAR,
    "Cumsum": T.Cumsum,
    "inverse of Cumsum": lambda: T.Cumsum().inv,
    "TriangularAffine": lambda: T.TriangularAffine(variable(1, 2, 3), np.tri(3)),
    "Softmax": T.Softmax,
    "StickBreaking": T.StickBreaking,
    "Ordered": T.Ordered,
    "LowerCholesky": T.LowerCholesky,
    "PositiveDefinite": T.PositiveDefinite,
    "CorrCholesky": T.CorrCholesky,
    "inverse": lambda: T.Exp().inv,
    "inverse of Affine": lambda: T.Affine(1, 2).inv,
    "onto an interval": lambda: T.transform_to(constraints.Interval(np.arange(3.0), 5)),
    "onto a half-line": lambda: T.transform_to(constraints.Interval(2, np.inf)),
    "onto the log-simplex": lambda: T.transform_to(constraints.log_simplex),
    **{
        f"onto {name}": lambda name=name: T.transform_to(getattr(constraints, name))
        for name in ("correlation", "positive_increasing", "zero_sum", "unit_vector")
    },
    "layer with its context": lambda: moved_on(LINKS["layer with a context"]()).given([0.5]),
}

CONSTRAINTS = {
    name: lambda name=name: getattr(constraints, name)
    for name in constraints.__all__
    if name.islower()
} | {
    "Constraint": constraints.Constraint,
    "Interval": lambda: constraints.Interval(np.arange(3.0), 5, "left", integer=True, name="steps"),
    "Independent": lambda: constraints.Independent(constraints.positive, 1),
    "Cat's codomain": lambda: TRANSFORMS["Cat"]().codomain,
}

_SMALL = {"hidden": 3, "dtype": np.float64}
LINKS = {
    "AffineCoupling": lambda: links.AffineCoupling(3, **_SMALL),
    "SplineCoupling": lambda: links.SplineCoupling(3, num_bins=3, flip=True, **_SMALL),
    "MaskedAutoregressive": lambda: links.MaskedAutoregressive(3, **_SMALL),
    "SplineAutoregressive": lambda: links.SplineAutoregressive(3, num_bins=2, **_SMALL),
    "InvertibleLinear": lambda: links.InvertibleLinear(3, -np.eye(3)[::-1], dtype=np.float64),
    "layer with a context": lambda: links.AffineCoupling(3, context_size=1, **_SMALL),
    "Flow": lambda: links.Flow(
        3, [links.SplineCoupling(3, num_bins=2, **_SMALL), links.AffineCoupling(3, **_SMALL).inv]
    ),
    "Trainable": lambda: links.Trainable(D.Gamma, k=2, theta=[1, 3]),
    "Trainable, in part": lambda: links.Trainable(D.Uniform, -1, np.ones(2), fixed="low"),
    "Trainable matrix": lambda: links.Trainable(D.MultivariateNormal, np.zeros(2), np.eye(2)),
    "Trainable mixture": lambda: links.Trainable(
        D.MixtureSameFamily,
        links.Trainable(D.Categorical, [0.25, 0.75]),
        links.Trainable(D.Normal, [-1, 1], [1, 2]),
    ),
    "Trainable wrapper": lambda: links.Trainable(
        D.Truncated, D.Normal(chainer.Parameter(np.zeros(2)), 1), low=-1
    ),
    "DistributionHead": lambda: links.DistributionHead(
        D.Normal, np.zeros(2), np.ones(2), in_size=3, shared="scale"
    ),
    "DistributionHead of labels": lambda: links.DistributionHead(
        D.Categorical, logit=np.zeros(4), in_size=3
    ),
}

_RAIN = [(["rain"], np.log([0.8, 0.2])), (["rain", "wet"], np.log([[0.9, 0.1], [0.2, 0.8]]))]
_NESTING = {"b": (np.ones(2, np.float32), [1.5]), "a": collections.OrderedDict(z=np.eye(2))}

OTHERS = {
    "unflatten": (
        lambda: chainprob.flatten(_NESTING)[1],
        ["it(np.arange(7.0))", "it(chainer.Variable(np.arange(7.0)))"],
    ),
    "unflatten of a Link": (
        lambda: chainprob.flatten([LINKS["Trainable"]()])[1],
        ["it(np.arange(3.0))[0]().mean"],
    ),
    "head that has not met an input": (
        lambda: links.DistributionHead(D.Normal, np.zeros(2), np.ones(2), initialW=0.1),
        ["it(np.ones((1, 3))).log_prob(0)"],
    ),
    "FactorGraph": (
        lambda: FactorGraph(_RAIN).condition({"wet": 1}),
        ["it.marginals()", "it.map()"],
    ),
    "GaussianFactor": (
        lambda: GaussianFactor(np.array([[2.0, 0.5], [0.5, 1]]), [1, 0], 0.5),
        ["it.mean", "it.covariance"],
    ),
}


def notebook_family():
    """A class that no module holds, which cloudpickle saves by value, and which has been used."""
    from chainprob.kernels import formula, ops

    @formula(scale=constraints.positive)
    def log_density(x, scale):
        return ops.log(x) - 2 * ops.log(scale) - 0.5 * (x / scale) ** 2

    class Rayleigh(D.ElementwiseDistribution):
        scale = D.parameter(constraints.positive)
        domain = constraints.positive

        def __init__(self, scale):
            super().__init__({"scale": scale})

        @D.fused
        def log_prob(self, x):
            return log_density(x, self.scale)

        @D.fused_property
        def mode(self):
            return self.scale

    dist = Rayleigh([1, 2])
    dist.log_prob(1)
    return dist
