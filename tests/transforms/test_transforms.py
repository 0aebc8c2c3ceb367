"""Each transform against an independent formula, its inverse and its numerical Jacobian."""

import pickle
from collections.abc import Callable
from typing import NamedTuple

import chainer
import chainer.functions as F
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, linalg, special, stats

import chainprob.distributions as D
from chainprob import constraints
from chainprob import transforms as T
from chainprob.functions import algebra
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.cases import Case
from support.families import FAMILIES


def break_stick(x):
    shares = np.append(special.expit(x - np.log(np.arange(len(x), 0, -1))), 1)
    return shares * np.append(1, np.cumprod(1 - shares[:-1]))


def lower(x):
    return np.array([[np.exp(x[0]), 0, 0], [x[1], np.exp(x[2]), 0], [x[3], x[4], np.exp(x[5])]])


def unit_rows(x):
    (a, b, c), (u, v, w) = np.tanh(x), 1 / np.cosh(x)
    return np.array([[1, 0, 0], [a, u, 0], [b, v * c, v * w]])


class Row(NamedTuple):
    transform: T.Transform
    reference: Callable
    shape: tuple = ()
    free: Callable = np.ravel  # the entries of an output that fix the others
    positive: bool = False

    def draw(self, batch=(), seed=0):
        x = np.random.default_rng(seed).uniform(-1.5, 1.5, batch + self.shape)
        return np.asarray(np.exp(x) if self.positive else x)


MIRROR = np.array([1, 1, 1, 3]) / 12**0.5  # it takes the last axis to -(1, 1, 1, 1) / 2
BETWEEN = constraints.Interval(np.array([1, 1, -np.inf]), np.array([4, np.inf, 2]))
ROWS = {
    "Affine": Row(T.Affine(1, -2), lambda x: 1 - 2 * x),
    "Exp": Row(T.Exp(), np.exp),
    "Power": Row(T.Power(-1.5), lambda x: x**-1.5, positive=True),
    "Sigmoid": Row(T.Sigmoid(), special.expit),
    "Softplus": Row(T.Softplus(), lambda x: np.logaddexp(0, x)),
    "Tanh": Row(T.Tanh(), np.tanh),
    "Cdf": Row(T.Cdf(D.Normal(1, 2)), stats.norm(1, 2).cdf),
    "SinhArcsinh": Row(T.SinhArcsinh(0.5, 1.5), lambda x: np.sinh(1.5 * (np.arcsinh(x) + 0.5))),
    "Cumsum": Row(T.Cumsum(), np.cumsum, (3,)),
    "TriangularAffine": Row(
        T.TriangularAffine([1, 2], [[-2, 0], [0.5, 3]]),
        lambda x: np.array([1 - 2 * x[0], 2 + 0.5 * x[0] + 3 * x[1]]),
        (2,),
    ),
    "StickBreaking": Row(T.StickBreaking(), break_stick, (3,), lambda y: y[:-1]),
    "Ordered": Row(T.Ordered(), lambda x: np.cumsum([x[0], *np.exp(x[1:])]), (3,)),
    "LowerCholesky": Row(T.LowerCholesky(), lower, (6,), lambda y: y[np.tril_indices(3)]),
    "PositiveDefinite": Row(
        T.PositiveDefinite(), lambda x: lower(x) @ lower(x).T, (6,), lambda y: y[np.tril_indices(3)]
    ),
    "CorrCholesky": Row(T.CorrCholesky(), unit_rows, (3,), lambda y: y[np.tril_indices(3, -1)]),
    "Permute": Row(T.Permute([2, 0, 1], axis=-2), lambda x: x[[2, 0, 1]], (3, 2)),
    "Reshape": Row(T.Reshape((2, 2), 4), np.ravel, (2, 2)),
    "Independent": Row(T.Independent(T.Affine(0, [1, 3]), 2), lambda x: x * [1, 3], (2, 2)),
    "Compose": Row(
        T.Compose([T.Affine(0, 0.5), [[T.Reshape((3, 1), 3)], T.Ordered()], T.Exp()]),
        lambda x: np.exp(np.cumsum([x[0, 0] / 2, *np.exp(x[1:, 0] / 2)])),
        (3, 1),
    ),
    "Cat": Row(
        T.Cat([T.Exp(), T.StickBreaking()], lengths=[1, 2]),
        lambda x: np.append(np.exp(x[0]), break_stick(x[1:])),
        (3,),
        lambda y: y[:-1],
    ),
    "Stack": Row(
        T.Stack([T.Exp(), T.Permute([1, 0])]),
        lambda x: np.stack([np.exp(x[:, 0]), x[::-1, 1]], -1),
        (2, 2),
    ),
    "inverse": Row(T.Exp().inv, np.log, positive=True),
    "interval": Row(
        T.Independent(T.transform_to(BETWEEN), 1),
        lambda x: np.array([1 + 3 * special.expit(x[0]), 1 + np.exp(x[1]), 2 - np.exp(-x[2])]),
        (3,),
    ),
    "positive_increasing": Row(
        T.transform_to(constraints.positive_increasing), lambda x: np.cumsum(np.exp(x)), (3,)
    ),
    "correlation": Row(
        T.transform_to(constraints.correlation),
        lambda x: unit_rows(x) @ unit_rows(x).T,
        (3,),
        lambda y: y[np.tril_indices(3, -1)],
    ),
    "zero_sum": Row(
        T.transform_to(constraints.zero_sum),
        lambda x: (np.eye(4) - 2 * np.outer(MIRROR, MIRROR)) @ np.append(x, 0),
        (3,),
        lambda y: linalg.helmert(4) @ y,
    ),
    "log_simplex": Row(
        T.transform_to(constraints.log_simplex),
        lambda x: np.log(break_stick(x)),
        (3,),
        lambda y: y[:-1] - y[-1],
    ),
}
SATURATING = "Exp Sigmoid Softplus Tanh StickBreaking LowerCholesky CorrCholesky".split()
every_bijection = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


def numerical_log_det(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(x.size, *x.shape)
    jacobian = [(function(x + h) - function(x - h)) / (2 * step) for h in steps]
    return np.linalg.slogdet(np.reshape(jacobian, (x.size, x.size)))[1]


@every_bijection
def test_values_round_trip_and_jacobian(row):
    t, x = row.transform, row.draw((3,))
    y, log_det = t.forward_and_log_det(x)
    check_equivalent(y, np.array([row.reference(one) for one in x]), rtol=1e-12, atol=1e-15)
    expected = [numerical_log_det(lambda v: row.free(host(t(np.asarray(v)))), one) for one in x]
    check_equivalent(log_det, np.array(expected), rtol=0, atol=1e-7)
    check_equivalent((t(x), t.log_det_jacobian(x)), (y, log_det), rtol=1e-14)
    check_equivalent((*t.inverse_and_log_det(y), t.inv(y)), (x, -log_det, x), atol=1e-10)
    assert (t.forward_shape(x.shape), t.inverse_shape(y.shape)) == (y.shape, x.shape)
    assert t.domain.check(x).shape == t.codomain.check(y).shape == log_det.shape == (3,)
    assert t.domain.check(x).all()
    assert t.codomain.check(y).all()
    assert t(row.draw((0,))).shape == (0, *y.shape[1:])


@every_bijection
def test_two_orders_of_gradients(row):
    t = row.transform

    def there_and_back(x):
        y, log_det = t.forward_and_log_det(x)
        return y, log_det, t.inverse_and_log_det(y)

    x = row.draw()
    x.flat[0] = row.positive  # formulas that use |x| must still be smooth at 0
    check_grads(there_and_back, x, order=2)


def test_gradients_of_parameters():
    def both_ways(x, loc, scale, exponent):
        t = T.Compose([T.Power(exponent), T.Affine(loc, scale)])
        return t.forward_and_log_det(x), t.inverse_and_log_det(x)

    check_grads(both_ways, *map(np.array, ([0.5, 2], [-1.0, 3], [2.0, -3], 1.5)), order=2)


@every_bijection
def test_on_the_gpu(row, gpu):
    t = row.transform
    if row is ROWS["interval"]:
        t = T.transform_to(constraints.Interval(1, 4))

    def run(device):
        x = leaf(row.draw((2,)), np.float64, device)
        y, log_det = t.forward_and_log_det(x)
        # The double compiles each kernel with g++, so the inverses are left to a real GPU.
        back = () if hasattr(gpu.xp, "IS_DOUBLE") else t.inverse_and_log_det(y)
        return y, log_det, back, slopes(y, x, upstream=np.arange(y.size).reshape(y.shape))

    found = run(gpu)
    assert found[0].xp is found[1].xp is gpu.xp
    check_equivalent(found, run(None), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@settings(max_examples=8)
@given(values=st.lists(st.floats(-900, 900), min_size=3, max_size=3))
def test_saturated_outputs_stay_in_the_codomain(dtype, values):
    x = np.array(values, dtype)
    onto = [T.transform_to(constraints.Interval(*b)) for b in [(1000, 1001.5), (3, np.inf)]]
    for t in [*(ROWS[name].transform for name in SATURATING), *onto]:
        y, log_det = t.forward_and_log_det(x)
        assert y.dtype == log_det.dtype == dtype
        assert t.codomain.check(y).all(), t
        assert np.isfinite(host(log_det)).all(), t
        assert np.isfinite(host(t.inverse(y))).all(), t


@pytest.mark.parametrize(
    ("transform", "slope"),
    [
        (T.Sigmoid(), lambda x: 1 / (2 + 2 * mpmath.cosh(x))),
        (T.Tanh(), lambda x: mpmath.sech(x) ** 2),
        (T.Softplus(), lambda x: 1 / (1 + mpmath.exp(-x))),
    ],
    ids=["Sigmoid", "Tanh", "Softplus"],
)
def test_log_determinants_far_into_the_tails(transform, slope):
    x = np.float32([-1e4, -200, -20, 20, 200, 1e4])
    with mpmath.workdps(60):
        expected = np.float32([mpmath.log(slope(mpmath.mpf(float(v)))) for v in x])
    check_equivalent(transform.log_det_jacobian(x), expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e25), ("float64", 1e200)])
def test_sinh_arcsinh_from_tiny_to_huge(dtype, far):
    x, rtol = leaf([-far, -3, 1 / far, 1e9, far], dtype), 2e-7 if dtype == "float32" else 1e-12
    with mpmath.workdps(60):
        inner = [(mpmath.asinh(v), 1.25 * mpmath.asinh(v)) for v in host(x).tolist()]
        rows = [[mpmath.sinh(b), 1.25 * mpmath.cosh(b) / mpmath.cosh(a)] for a, b in inner]
    (y, slope), t = np.array(rows, float).T, T.SinhArcsinh(0, 1.25)
    found = (*t.forward_and_log_det(x), slopes(t(x), x)[0], *t.inverse_and_log_det(y.astype(dtype)))
    check_equivalent(found, (y, np.log(slope), slope, x, -np.log(slope)), rtol)
    assert np.isfinite(host(T.SinhArcsinh(0, 3)(x))).all()


def test_sinh_arcsinh_skews_a_normal():
    def skewed(skewness, tailweight):
        return D.TransformedDistribution(D.Normal(0, 1), T.SinhArcsinh(skewness, tailweight))

    x, parameters = np.array([-40.0, 0.3, 900]), (np.array(0.5), np.array(2.0))
    expected = stats.norm.logsf(np.sinh(np.arcsinh(x) / 2 - 0.5))
    check_equivalent(skewed(*parameters).log_survival_function(x), expected, 1e-12)
    check_grads(lambda *p: (skewed(*p).log_prob(x), skewed(*p).icdf(0.1)), *parameters, order=2)


def test_maps_that_mix_entries_give_a_gaussian_its_moments():
    lower, scale = np.array([[[2, 0], [1, -3.0]], [[1, 0], [0.5, 0.5]]]), np.array([1, 0.5])

    def mixed(loc, lower):
        maps = T.Cumsum(), T.TriangularAffine(loc, algebra.tril(lower)), T.Cumsum().inv
        return D.TransformedDistribution(D.Independent(D.Normal(1, scale), 1), maps)

    back, loc, x = np.linalg.inv(np.tri(2)), np.array([1e12, 0]), np.array([0.3, 2])
    for i, whole in enumerate(back @ lower @ np.tri(2)):
        frozen = stats.multivariate_normal(whole.sum(1), whole * scale**2 @ whole.T)
        d = mixed(0, lower)[i]
        found = d.log_prob(x), d.mean, d.entropy, mixed(loc, lower).variance[i]
        expected = frozen.logpdf(x), frozen.mean, frozen.entropy(), np.diag(frozen.cov)
        check_equivalent(found, tuple(map(np.array, expected)), 1e-12, 1e-15)
    check_grads(lambda *p: (mixed(*p).log_prob(x), mixed(*p).stddev), scale, lower, order=2)


def test_the_running_sum_of_counts_and_of_waits():
    counts = D.TransformedDistribution(D.Independent(D.Poisson([2, 3]), 1), T.Cumsum())
    expected = [stats.poisson([2, 3]).logpmf([1, 3]).sum(), -np.inf, -np.inf]
    check_equivalent(counts.log_prob([[1, 4], [4, 1], [1, 2.5]]), np.array(expected), 1e-6)
    waits = D.TransformedDistribution(D.Independent(D.Exponential([1, 1]), 1), T.Cumsum())
    assert host(waits.log_prob([[1, 4], [4, 1]])).tolist() == [-4, -np.inf]


def test_small_values_keep_their_digits():
    check_equivalent(T.Tanh()(np.float32(1e-20)), np.float32(1e-20), rtol=1e-6)
    x = np.float32([30, -25, 3])
    check_equivalent(T.StickBreaking().inverse(T.StickBreaking()(x)), x, rtol=1e-5)
    assert constraints.increasing.check(T.Ordered()(np.float32([1e4, -30, -200])))


def test_maps_that_are_not_bijections():
    x = np.array([0.3, -1, 2])
    softmax, shares = T.Softmax(), special.softmax(x)
    check_equivalent((softmax(x), softmax(softmax.inverse(shares))), (shares, shares))
    expected = numerical_log_det(lambda v: special.softmax([*v, 0])[:-1], x[:-1] - x[-1])
    check_equivalent(softmax.log_det_jacobian(x), np.array(expected), rtol=1e-8)
    check_equivalent(T.Abs().forward_and_log_det(x), (abs(x), np.zeros(3)))
    assert not any(t.bijective for t in (softmax, T.Abs(), T.Compose([T.Abs(), T.Exp()])))


@pytest.mark.parametrize(("size", "area"), [(2, 2 * np.pi), (3, 4 * np.pi), (4, 2 * np.pi**2)])
def test_the_map_onto_the_sphere_weighs_each_ray_as_one(size, area):
    t = T.transform_to(constraints.unit_vector)
    direction = stats.uniform_direction(size).rvs(random_state=0)
    lengths = np.linspace(0.01, 8, 4001)
    y, log_weight = t.forward_and_log_det(lengths[:, None] * direction)
    check_equivalent(y, np.tile(direction, (len(lengths), 1)), rtol=1e-14)
    shells = area * lengths ** (size - 1) * np.exp(log_weight.array)
    assert integrate.trapezoid(shells, lengths) == pytest.approx(area, 1e-9)
    check_grads(t.forward_and_log_det, 1.3 * direction, order=2)
    assert t(np.float32(1e25 * direction)).dtype == np.float32
    assert constraints.unit_vector.check(t(np.float32(1e25 * direction)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("zero_sum", [[0, 0, 0], [1e9, -3e8, -7e8]], [[1e-9, 0, 0], [np.inf, -np.inf, 0]]),
        ("unit_vector", [[0.6, -0.8], [0, 1]], [[0, 0], [0.6, 0.801], [np.nan, 1]]),
        ("positive_increasing", [[1e-9, 2]], [[0, 1], [2, 2], [1, np.inf]]),
        ("correlation", [[[1, -0.9], [-0.9, 1]]], [[[1, 0], [0, 2]], [[1, 2], [2, 1]]]),
    ],
)
def test_what_the_constraints_of_models_hold(name, inside, outside, dtype):
    constraint = getattr(constraints, name)
    assert constraint.check(np.array(inside, dtype)).all()
    assert not constraint.check(np.array(outside, dtype)).any()
    nudged = np.array(inside[0]) + 0.01 * np.random.default_rng(0).random(np.shape(inside[0]))
    if name != "positive_increasing":
        assert constraint.check(constraint.retract(chainer.Variable(nudged)))


def test_a_normal_on_the_plane_of_zero_sums():
    base = D.Independent(D.Normal(np.zeros(2), 2), 1)
    dist = D.TransformedDistribution(base, T.transform_to(constraints.zero_sum))
    singular = stats.multivariate_normal(cov=4 * (np.eye(3) - 1 / 3), allow_singular=True)
    x = np.array([[1, -3, 2], [1, 1, 1.0]])
    check_equivalent(dist.log_prob(x), singular.logpdf(x), rtol=1e-12)


def test_compositions_know_their_sets_and_direction():
    t = T.Compose([T.Exp(), T.Affine(1, -2)])
    assert (t.codomain.low, t.codomain.high, t.sign) == (-np.inf, 1, -1)
    assert (t.inv.domain.high, t.inv.inv.parts) == (1, t.parts)
    assert T.Compose([T.Affine(0, [1, -1]), T.Affine(0, -1)]).sign.tolist() == [-1, 1]


def test_dtypes():
    assert T.Affine(0.1, 1)(np.zeros(())).item() == 0.1
    assert T.Affine(np.float32([1]), 2)(np.zeros(1)).dtype == np.float32
    assert T.Compose([T.Exp(), T.Affine(np.ones(1))])([1]).item() == pytest.approx(np.e + 1, 1e-15)
    assert T.Exp()(np.arange(2)).dtype == np.float32


@every_bijection
def test_an_inverse_that_has_been_used_pickles(row):
    inverse, y = row.transform.inv, row.transform(row.draw())
    expected = inverse.forward_and_log_det(y)
    twin = pickle.loads(pickle.dumps(inverse))
    check_equivalent(twin.forward_and_log_det(y), expected, rtol=0)
    assert repr(twin) == repr(inverse)


class Sinh(T.Transform):
    def forward_and_log_det(self, x):
        return F.sinh(x), F.log(F.cosh(x))


def test_a_subclass_gets_the_methods_that_follow_from_its_own():
    x = np.array([0.5])
    check_equivalent((Sinh()(x), Sinh().log_det_jacobian(x)), (np.sinh(x), np.log(np.cosh(x))))
    with pytest.raises(NotImplementedError, match="Sinh defines neither inverse nor inverse_and"):
        Sinh().inverse(x)


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (ValueError, r"Affine: scale .* at index \(1,\)", lambda: T.Affine(0, [1, 0])),
        (ValueError, r"Power: exponent .* nan", lambda: T.Power(np.nan)),
        (ValueError, r"loc \(2,\), scale \(3,\)", lambda: T.Affine([0, 0], [1, 1, 1])),
        (TypeError, "float32.*float64", lambda: T.Affine(np.float32([0]), np.ones(1))),
        (ValueError, "tailweight must hold positive", lambda: T.SinhArcsinh(0, 0)),
        (ValueError, "scale_tril must be lower", lambda: T.TriangularAffine(0, np.ones((2, 2)))),
        (ValueError, "not be singular", lambda: T.TriangularAffine(0, [[1, 0], [1, 0]])),
        (
            ValueError,
            r"loc must be finite.*\(1,\)",
            lambda: T.TriangularAffine([0, np.nan], np.eye(2)),
        ),
        (ValueError, r"loc of shape \(3,\)", lambda: T.TriangularAffine([0, 0, 0], np.eye(2))),
        (
            ValueError,
            r"values of shape \(3,\)",
            lambda: T.TriangularAffine(0, np.eye(2))([1, 2, 3]),
        ),
        (ValueError, "each of 0 to 2 once", lambda: T.Permute([0, 1, 1])),
        (ValueError, r"2 entries .* \(3,\)", lambda: T.Permute([1, 0])([1, 2, 3])),
        (ValueError, r"\(2, 3\) and \(5,\)", lambda: T.Reshape((2, 3), 5)),
        (ValueError, r"rank 1, but the shape is \(\)", lambda: T.StickBreaking()(1)),
        (ValueError, r"rank 2, .* \(2,\)", lambda: T.Independent(T.Exp(), 2)([1, 2])),
        (ValueError, r"triangle.*\(4,\)", lambda: T.LowerCholesky()(np.zeros(4))),
        (ValueError, r"\(2, 3\) is not square", lambda: T.CorrCholesky().inverse(np.ones((2, 3)))),
        (ValueError, r"3 entries .* \(2,\)", lambda: T.Cat([T.Exp()], lengths=[3])([1, 2])),
        (ValueError, "2 transforms", lambda: T.Cat([T.Exp(), T.Exp()], lengths=[3])),
        (ValueError, "negative", lambda: T.Stack([T.Exp()], axis=0)),
        (ValueError, "rank 1 into rank 2", lambda: T.Stack([T.LowerCholesky()])),
        (ValueError, "simplex", lambda: T.Compose([T.StickBreaking(), T.Exp()])),
        (TypeError, r"call Exp\(\)", lambda: T.Compose([T.Exp])),
        (ValueError, "discrete", lambda: T.Cdf(D.Poisson(1))),
        (ValueError, "discrete", lambda: T.transform_to(constraints.count)),
        (NotImplementedError, "register", lambda: T.transform_to(constraints.Constraint())),
    ],
)
def test_bad_input(error, message, action):
    with pytest.raises(error, match=message):
        action()


def test_unchecked_bad_parameters_give_nan():
    t = T.Affine(0, [1, 0], validate_args=False)
    for value in (*t.forward_and_log_det(1), *t.inverse_and_log_det(1)):
        assert np.isnan(host(value)).tolist() == [False, True]
    t = T.TriangularAffine(0, [[[1]], [[0]]], validate_args=False)
    for value in (*t.forward_and_log_det([1]), *t.inverse_and_log_det([1])):
        assert np.isnan(host(value)).ravel().tolist() == [False, True]


def check_reaches(constraint, value):
    onto = T.transform_to(constraint)
    free = onto.inverse(value)
    assert free.shape == onto.inverse_shape(value.shape)
    check_equivalent(onto(free), value, rtol=1e-6, atol=1e-9)
    assert constraint.check(onto(np.random.default_rng(0).normal(0, 1.5, free.shape))).all()


def test_transform_to_reaches_the_parameters_and_samples_of_every_family():
    for family in FAMILIES:
        case = Case(family, (2,))
        dist = family.make(**case.parameters)
        for name, constraint in getattr(dist, "arg_constraints", {}).items():
            if name in case.parameters and not constraint.discrete:
                check_reaches(constraint, host(getattr(dist, name)))
        if not case.discrete and not isinstance(dist, D.Delta):
            check_reaches(dist.domain, case.x)


def test_transform_to_has_a_rule_for_every_declared_parameter():
    classes = [getattr(D, name) for name in D.__all__]
    declared = [c for cls in classes for c in getattr(cls, "arg_constraints", {}).values()]
    for constraint in pickle.loads(pickle.dumps([c for c in declared if not c.discrete])):
        onto = T.transform_to(constraint)
        assert constraint.check(onto(np.ones((3,) * onto.domain.event_ndim))).all()


def test_transforms_follow_their_parameters():
    link = chainer.Link()
    with link.init_scope():
        link.scale = chainer.Parameter(np.array([2.0]))
    inverse = T.Affine(0, link.scale).inv
    assert (inverse(6).item(), inverse.sign) == (3, 1)
    link.scale.grad = np.array([5.0])
    chainer.optimizers.SGD(lr=1).setup(link).update()
    assert (inverse(6).item(), inverse.sign) == (-2, -1)
