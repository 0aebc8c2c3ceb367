"""Flow layers against numerical Jacobians, quadrature and a plain spline."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob.distributions as D
from chainprob import links, transforms
from chainprob.testing import check_equivalent, check_grads

from support.links import plain_numpy, shaken  # noqa: F401

LAYERS = [
    links.AffineCoupling,
    links.SplineCoupling,
    links.MaskedAutoregressive,
    links.SplineAutoregressive,
]
each_layer = pytest.mark.parametrize("kind", LAYERS)


def make(kind, dim, seed=0, amount=0.3, **options):
    np.random.seed(seed)
    return shaken(kind(dim, 8, **{"dtype": np.float64, **options}), amount, seed)


def jacobian(f, x, step=1e-6):
    moves = step * np.eye(len(x))
    return (f(x + moves).array - f(x - moves).array).T / (2 * step)


@each_layer
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_starts_as_the_identity(kind, dtype):
    x = np.linspace(-5, 5, 33).reshape(11, 3)
    layer, tolerance = kind(3, dtype=dtype), 16 * np.finfo(dtype).eps
    for y, log_det in layer.forward_and_log_det(x), layer.inverse_and_log_det(x):
        assert y.dtype == log_det.dtype == dtype
        np.testing.assert_allclose(y.array, x, atol=tolerance)
        np.testing.assert_allclose(log_det.array, 0, atol=tolerance)


@each_layer
@settings(max_examples=8)
@given(st.integers(2, 5), st.booleans(), st.sampled_from([0, 2]), st.integers(0, 999))
def test_round_trips_and_matches_the_numerical_jacobian(kind, dim, flip, context_size, seed):
    rng = np.random.default_rng(seed)
    layer = make(kind, dim, seed, flip=flip, context_size=context_size)
    if context_size:
        layer = layer.given(rng.normal(size=context_size))
    x = 2 * rng.normal(size=dim)
    y, log_det = layer.forward_and_log_det(x)
    back, inverse_log_det = layer.inverse_and_log_det(y)
    np.testing.assert_allclose(back.array, x, atol=1e-7)
    assert inverse_log_det.item() == pytest.approx(-log_det.item(), abs=1e-7)
    assert np.linalg.slogdet(jacobian(layer, x)) == pytest.approx((1, log_det.item()), abs=1e-5)


@pytest.mark.parametrize("flip", [False, True])
def test_which_coordinates_see_which(flip):
    x = np.array([0.3, -0.2, 0.5, 0.1, -0.4])
    lower = np.tril(np.ones((5, 5), bool))
    found = jacobian(make(links.MaskedAutoregressive, 5, flip=flip).inverse, x) != 0
    np.testing.assert_array_equal(found, lower.T if flip else lower)
    halves = np.eye(5, dtype=bool)
    halves[2:, :2] = True
    found = jacobian(make(links.AffineCoupling, 5, flip=flip), x) != 0
    np.testing.assert_array_equal(found, halves.T if flip else halves)


def test_the_spline_is_the_rational_quadratic_through_its_knots():
    layer = make(links.SplineAutoregressive, 1, amount=1, num_bins=3, bound=2)
    raw = layer.network(chainer.Variable(np.zeros((1, 1)))).array[0]
    logs = raw / np.sqrt(1 + raw**2 / 25)
    xs, ys = (np.r_[0, special.softmax(v).cumsum()] * 4 - 2 for v in (logs[:3], logs[3:6]))
    d = np.r_[1, np.exp(logs[6:]), 1]
    for k in range(3):
        t = np.linspace(0, 1, 7)
        s = (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k])
        share = (s * t**2 + d[k] * t * (1 - t)) / (s + (d[k] + d[k + 1] - 2 * s) * t * (1 - t))
        x, y = (xs[k] + t * np.diff(xs)[k])[:, None], (ys[k] + share * np.diff(ys)[k])[:, None]
        np.testing.assert_allclose(layer.inverse(x).array, y, atol=1e-12)
        np.testing.assert_allclose(layer(y).array, x, atol=1e-12)
    np.testing.assert_array_equal(layer([[-2.5], [9]]).array, [[-2.5], [9]])


@pytest.mark.parametrize("kind", [links.SplineCoupling, links.MaskedAutoregressive])
@pytest.mark.parametrize("method", ["forward_and_log_det", "inverse_and_log_det"])
@pytest.mark.quick(when=lambda method: method == "forward_and_log_det")
def test_gradients_to_second_order(kind, method):
    x, context = np.array([0.3, -1.2]), np.array([0.4])

    def mapped(layer, x, context):
        return getattr(layer.given(context), method)(x)

    layer = make(kind, 2, context_size=1)

    # One random direction through all the weights costs far less than each weight in turn.
    def along(step, x, context):
        rng, moved = np.random.default_rng(0), layer.copy()
        for part in moved.network:
            for name in "Wb":
                value = getattr(part, name).array
                vars(part)[name] = value + F.broadcast_to(step, value.shape) * rng.normal(
                    size=value.shape
                )
        return mapped(moved, x, context)

    check_grads(along, 0.0, x, context, order=2)


@pytest.mark.parametrize("kind", [links.SplineCoupling, links.SplineAutoregressive])
def test_gradients_at_the_knots_of_a_new_spline(kind):
    x = chainer.Variable(np.repeat(np.arange(-4.0, 5), 2).reshape(-1, 2))
    layer = kind(2, dtype=np.float64)
    for f in layer, layer.inverse:
        np.testing.assert_allclose(chainer.grad([F.sum(f(x))], [x])[0].array, 1)


@each_layer
def test_the_density_integrates_to_one_and_describes_the_samples(kind):
    flow = links.Flow(2, [make(kind, 2, i, 0.1, flip=bool(i)) for i in range(2)])
    axis = np.arange(-9, 9, 0.1) + 0.05
    with chainer.no_backprop_mode():
        grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
        mass = flow().prob(grid).array * 0.1**2
        x, log_prob = flow().sample_and_log_prob(2000, np.random.default_rng(0))
        np.testing.assert_allclose(flow().log_prob(x).array, log_prob.array, atol=1e-8)
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    marginal = mass.sum(axis=1).cumsum()
    assert stats.kstest(x.array[:, 0], lambda v: np.interp(v, axis + 0.05, marginal)).pvalue > 1e-3


@each_layer
def test_wild_weights_and_data_stay_finite_in_float32(kind):
    layer = make(kind, 2, amount=30, dtype=np.float32)
    x = chainer.Variable(np.linspace(-4.5, 4.5, 2000, dtype=np.float32).reshape(-1, 2))
    for y, log_det in layer.forward_and_log_det(x), layer.inverse_and_log_det(x):
        gradients = chainer.grad([F.sum(y) + F.sum(log_det)], [x, *layer.params()])
        assert all(np.isfinite(v.array).all() for v in (y, log_det, *gradients))


@each_layer
def test_infinite_and_nan_data(kind):
    flow = links.Flow(2, [make(kind, 2, i, flip=bool(i)) for i in range(2)])
    log_prob = flow().log_prob([[0, 1], [np.inf, 1], [0, -np.inf]])
    assert log_prob.array[1:].tolist() == [-np.inf, -np.inf]
    alone = chainer.grad([F.sum(flow().log_prob([0, 1]))], list(flow.params()))
    for a, b in zip(chainer.grad([F.sum(log_prob)], list(flow.params())), alone, strict=True):
        np.testing.assert_allclose(a.array, b.array, atol=1e-12)
    assert np.isnan(flow().log_prob([[np.nan, 0], [0, np.nan]]).array).all()


@each_layer
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_batch_shapes(kind, batch):
    y, log_det = kind(3, ()).forward_and_log_det(np.zeros((*batch, 3), int))
    assert (y.shape, log_det.shape, y.dtype) == ((*batch, 3), batch, np.float32)


@each_layer
def test_a_context_makes_a_batch_with_independent_draws(kind):
    layers = [make(kind, 2, i, context_size=3, flip=bool(i)) for i in range(2)]
    flow = links.Flow(2, [layers[0], transforms.Compose([layers[1].inv, transforms.Affine(1, 2)])])
    context = np.random.default_rng(0).normal(size=(4, 3))
    d, x = flow(context), np.array([0.3, -0.2])
    assert (d.batch_shape, d.event_shape) == ((4,), (2,))
    each = [flow(row).log_prob(x).item() for row in context]
    np.testing.assert_allclose(d.log_prob(x).array, each)
    assert len(set(each)) == 4
    assert len(np.unique(flow(np.zeros((4, 3))).sample().array)) == 8


def test_the_first_autoregressive_coordinate_sees_the_context():
    layer = make(links.MaskedAutoregressive, 3, context_size=1)
    first = layer.given([[0], [1]])(np.zeros(3)).array[:, 0]
    assert first[0] != first[1]


def test_a_spline_flow_learns_what_a_gaussian_cannot():
    rng = np.random.default_rng(0)
    np.random.seed(0)
    x = rng.normal(size=(256, 2))
    x[:, 1] = np.abs(x[:, 0]) - 1 + 0.2 * x[:, 1]
    flow = links.Flow(2, links.SplineCoupling(2, 16, activation=F.tanh))
    optimizer = chainer.optimizers.Adam(0.03).setup(flow)
    for _ in range(60):
        optimizer.update(lambda: -F.mean(flow().log_prob(x)))
    gaussian = stats.multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(x).mean()
    assert flow().log_prob(x).array.mean() > gaussian + 0.7


def values_and_gradients(layer, x):
    results = layer.inverse_and_log_det(layer.device.send(x))
    seeds = [chainer.Variable(layer.device.send(np.ones(y.shape))) for y in results]
    results += (*chainer.grad(results, list(layer.params()), seeds),)
    return np.concatenate([chainer.backends.cuda.to_cpu(v.array).ravel() for v in results])


def test_every_backend_agrees(device):
    x = np.array([[0.3, -1], [2, 0.5], [-1, 5]])
    for layer in make(links.MaskedAutoregressive, 2), make(links.SplineCoupling, 2):
        found = values_and_gradients(layer.copy("copy").to_device(device), x)
        with chainer.using_config("chainprob_cpu_backend", "numpy"):
            np.testing.assert_allclose(found, values_and_gradients(layer, x), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: links.AffineCoupling(1), ValueError, "AffineCoupling: dim must be at least 2"),
        (lambda: links.AffineCoupling(2.0), TypeError, "dim must be an int"),
        (lambda: links.AffineCoupling(2, (8, 0)), ValueError, "each hidden size"),
        (lambda: links.AffineCoupling(2, dtype=int), TypeError, "float type"),
        (lambda: links.AffineCoupling(2, activation="relu"), TypeError, "must be a function"),
        (lambda: links.SplineCoupling(2, num_bins=1), ValueError, "num_bins must be at least 2"),
        (lambda: links.SplineCoupling(2, bound=np.inf), ValueError, "positive finite"),
        (lambda: links.AffineCoupling(2)([1, 2, 3]), ValueError, r"\(..., 2\), but has \(3,\)"),
        (lambda: links.AffineCoupling(2).given([1]), ValueError, "takes no context"),
        (lambda: links.AffineCoupling(2, context_size=1)([1, 2]), TypeError, "needs a context"),
        (
            lambda: links.AffineCoupling(2, context_size=1).given(np.ones((3, 1)))(np.ones((4, 2))),
            ValueError,
            r"batch \(4,\), context's batch \(3,\)",
        ),
        (lambda: links.Flow(3, links.AffineCoupling(2)), ValueError, r"\(..., 2\), not \(3,\)"),
        (lambda: links.Flow(D.Normal(0, 1), links.AffineCoupling(2)), ValueError, "rank 1"),
        (lambda: links.Flow(2, links.AffineCoupling(2))([1, 2]), TypeError, "takes no input"),
        (
            links.Flow(2, links.AffineCoupling(2, context_size=1)),
            TypeError,
            "Flow needs an input",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_linear_layer_starts_where_told(dtype):
    matrix, x = np.array([[0, 2, 1], [-1, 0.5, 0], [0.25, 0, -3]]), np.array([[1, -2, 0.5]])
    tolerance = 16 * np.finfo(dtype).eps
    for start, expected in (None, np.eye(3)), (matrix.tolist(), matrix):
        layer = links.InvertibleLinear(3, start, dtype=dtype)
        y, log_det = layer.forward_and_log_det(x)
        assert y.dtype == log_det.dtype == layer.inverse(y).dtype == dtype
        np.testing.assert_allclose(y.array, x @ expected.T, atol=tolerance)
        np.testing.assert_allclose(log_det.array, [np.linalg.slogdet(expected)[1]], atol=tolerance)
    turn = links.InvertibleLinear(4, chainer.initializers.Orthogonal(1), dtype=dtype).W.array
    np.testing.assert_allclose(turn @ turn.T, np.eye(4), atol=tolerance)


def linear_layer(seed):
    matrix = np.random.default_rng(seed).normal(size=(3, 3))
    return shaken(links.InvertibleLinear(3, matrix, dtype=np.float64))


def test_a_linear_layer_makes_a_normal_of_any_covariance(tmp_path):
    flow, x = links.Flow(3, linear_layer(0)), np.random.default_rng(0).normal(size=(2, 3))
    (layer,), other = flow().transforms, links.Flow(3, linear_layer(1))
    matrix = jacobian(layer, x[0])
    np.testing.assert_allclose(layer.W.array, matrix, atol=1e-8)
    expected = stats.multivariate_normal(layer.b.array, matrix @ matrix.T).logpdf(x)
    chainer.serializers.save_npz(tmp_path / "flow.npz", flow)
    chainer.serializers.load_npz(tmp_path / "flow.npz", other)
    np.testing.assert_allclose(other().log_prob(x).array, expected, 1e-6)
    check_grads(lambda f, x: (f(x), f.inverse_and_log_det(x)), layer, x, order=2)


def test_a_linear_layer_on_the_gpu(gpu):
    layer, x = linear_layer(0), np.array([[1, -2, 0.5]])
    expected = layer(x), layer.inverse_and_log_det(x)
    layer.to_device(gpu)
    check_equivalent((layer(gpu.send(x)), layer.inverse_and_log_det(gpu.send(x))), expected)


@pytest.mark.parametrize(
    ("message", "matrix"), [("invertible", np.ones((2, 2))), (r"\(2, 2\), not \(3, 3\)", np.eye(3))]
)
def test_a_linear_layer_refuses_a_bad_start(message, matrix):
    with pytest.raises(ValueError, match=message):
        links.InvertibleLinear(2, matrix)
