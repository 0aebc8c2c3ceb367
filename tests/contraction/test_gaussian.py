import pickle

import chainer
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from chainprob.contraction import AdjointTape, GaussianFactor, markov_product
from chainprob.testing import check_grads, quick_grad_check

from support import host, leaf, slopes

METHODS = ["sequential", "parallel"]


def random_factors(batch, size, seed=0):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(*batch, size, size))
    precision = root @ root.swapaxes(-1, -2) + np.eye(size)
    return [precision, rng.normal(size=(*batch, size)), np.asarray(rng.normal(size=batch))]


def parts(factor):
    return factor.precision, factor.information, factor.log_scale


def dense(precision, information, log_scale, kept_states, semiring, without=None):
    """Write one chain as a single factor, and eliminate all but two states at once."""
    length, d = len(precision), precision.shape[-1] // 2
    matrix, vector, scale = np.zeros(((length + 1) * d,) * 2), np.zeros((length + 1) * d), 0.0
    for t in set(range(length)) - {without}:
        pair = slice(t * d, (t + 2) * d)
        matrix[pair, pair] += precision[t]
        vector[pair] += information[t]
        scale += log_scale[t]
    kept = np.isin(np.arange(len(vector)) // d, kept_states)
    inner, across = matrix[~kept][:, ~kept], matrix[kept][:, ~kept]
    covariance = np.linalg.inv(inner)
    scale += vector[~kept] @ covariance @ vector[~kept] / 2
    if semiring == "log":
        scale += np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    gain = across @ covariance
    return matrix[kept][:, kept] - gain @ across.T, vector[kept] - gain @ vector[~kept], scale


def check_chain(arrays, semiring, method, device):
    trans = GaussianFactor(*device.send(arrays))
    with AdjointTape() as tape:
        product = markov_product(trans, semiring, method)
    (adjoint,) = tape.adjoint(product, [trans])
    *batch, length = trans.batch_shape
    assert (product.batch_shape, adjoint.batch_shape) == (tuple(batch), trans.batch_shape)
    value, others = ([host(x) for x in parts(factor)] for factor in (product, adjoint))
    for n in np.ndindex(*batch):
        chain = [x[n] for x in arrays]
        cases = [(value, n, dense(*chain, [0, length], semiring))]
        cases += [(others, (*n, t), dense(*chain, [t, t + 1], semiring, t)) for t in range(length)]
        for ours, index, theirs in cases:
            for x, y in zip(ours, theirs, strict=True):
                assert_allclose(x[index], y, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
@pytest.mark.parametrize("length", range(1, 13))
def test_a_chain_agrees_with_dense_algebra(length, batch, method):
    for state in (1, 3):
        arrays = random_factors((*batch, length), 2 * state)
        check_chain(arrays, "log", method, chainer.get_device("@numpy"))


@pytest.mark.parametrize("method", [*METHODS, "auto"])
@pytest.mark.parametrize("semiring", ["log", "max"])
def test_a_chain_on_each_backend(device, semiring, method):
    check_chain(random_factors((2, 5), 4), semiring, method, device)


def test_products_compose_on_a_tape():
    arrays = random_factors((3, 2), 2)
    blocks = GaussianFactor(*arrays)
    flat = GaussianFactor(*(x.reshape(6, *x.shape[2:]) for x in arrays))
    unused = flat[:2]
    with chainer.no_backprop_mode(), AdjointTape() as tape:
        nested, direct = markov_product(markov_product(blocks)), markov_product(flat)
        markov_product(unused)
    (ours, zero), (theirs,) = tape.adjoint(nested, [blocks, unused]), tape.adjoint(direct, [flat])
    for x, y in zip(parts(ours), parts(theirs), strict=True):
        assert_allclose(x.array.reshape(y.shape), y.array, rtol=1e-10, atol=1e-12)
    assert_array_equal(zero.log_scale.array, [-np.inf] * 2)


@pytest.mark.parametrize("method", METHODS)
def test_gradients_of_a_chain(method, device):
    def f(arrays):
        trans = GaussianFactor(*arrays)
        with AdjointTape() as tape:
            product = markov_product(trans, method=method)
        pairs = trans + tape.adjoint(product, [trans])[0]
        return product.log_integral, pairs.mean, pairs.covariance

    def slope(arrays):
        total = markov_product(GaussianFactor(*arrays), method=method).log_integral
        return chainer.grad([total], arrays[:2], enable_double_backprop=True)

    for function in (f, slope):
        quick_grad_check(function, device.send(random_factors((3,), 4)))


def local_level(volume, noise, drift, dtype=np.float64):
    def linear(matrix, value, variance):
        return GaussianFactor.linear([matrix], np.array(value, dtype)[..., None], [[variance]])

    steps = linear([-1, 1], 0, drift) + linear([0, 1], volume[1:], noise)
    start = linear([1, 0], 0, 1e7) + linear([1, 0], volume[0], noise)
    return GaussianFactor.concatenate([start + steps[:1], steps[1:]])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-6), (np.float32, 1e-4)])
def test_the_nile_local_level(method, dtype, error):
    from statsmodels.api import datasets, tsa

    volume = datasets.nile.load().data["volume"].to_numpy()
    trans = local_level(volume, 15099.7, 1468.5, dtype)
    with AdjointTape() as tape:
        product = markov_product(trans, method=method)
    pairs = trans + tape.adjoint(product, [trans])[0]
    assert pairs.mean.dtype == product.log_integral.dtype == dtype
    assert_allclose(product.log_integral.array, -641.585578, rtol=0, atol=error)
    assert_allclose(pairs.log_integral.array, -641.585578, rtol=0, atol=error)

    model = tsa.UnobservedComponents(volume, "local level")
    model.ssm.initialize_known([0.0], [[1e7]])
    model.ssm.tolerance = 0
    right = model.smooth([15099.7, 1468.5]).smoother_results
    mean, covariance = pairs.mean.array, pairs.covariance.array
    assert_allclose(mean[:, 0], right.smoothed_state[0, :-1], rtol=error / 100)
    assert_allclose(mean[:, 1], right.smoothed_state[0, 1:], rtol=error / 100)
    assert_allclose(covariance[:, 0, 0], right.smoothed_state_cov[0, 0, :-1], rtol=error / 100)
    assert_allclose(covariance[:, 0, 1], right.smoothed_state_autocov[0, 0, :-1], rtol=error / 100)


def test_linear_is_a_normal_density(device):
    rng = np.random.default_rng(0)
    matrix, value, x = rng.normal(size=(2, 3)), rng.normal(size=(4, 2)), rng.normal(size=3)
    covariance = random_factors((5, 1), 2)[0]
    factor = GaussianFactor.linear(*device.send([matrix, value, covariance]))
    precision, information, log_scale = map(host, parts(factor))
    right = [stats.multivariate_normal(matrix @ x, c[0]).logpdf(value) for c in covariance]
    assert_allclose(log_scale + information @ x - precision @ x @ x / 2, right, rtol=1e-10)


def test_moments_and_the_integral(device):
    covariance, mean, _ = random_factors((), 3)
    factor = GaussianFactor.linear(*device.send([np.eye(3), mean, covariance]))
    assert_allclose(host(factor.mean), mean, rtol=1e-10)
    assert_allclose(host(factor.covariance), covariance, rtol=1e-10)
    assert_allclose(host(factor.log_integral), 0, atol=1e-12)


def test_gradients_of_the_constructors():
    def f(covariance, value, log_scale):
        seen = GaussianFactor.linear([[1], [2]], value, covariance)
        factor = seen + GaussianFactor([[1]], value[:1], log_scale)
        return parts(factor), factor.log_integral

    check_grads(f, *random_factors((), 2))


def test_an_impossible_factor_passes_on_no_gradient():
    leaves = [leaf(x) for x in random_factors((3,), 2)]
    leaves[2].array[1] = -np.inf
    total = markov_product(GaussianFactor(*leaves)).log_integral
    assert total.array == -np.inf
    assert not any(gradient.any() for gradient in slopes(total, *leaves))


def test_indexing_joining_and_pickling():
    arrays = random_factors((2, 3), 2)
    factor = GaussianFactor(*arrays)
    for index in [1, np.s_[:, None], np.s_[..., 1:], np.s_[[1, 0], 2], arrays[2] > 0]:
        assert_array_equal(factor[index].log_scale.array, arrays[2][index])
    joined = pickle.loads(pickle.dumps(GaussianFactor.concatenate([factor[0, :1], factor])))
    assert_array_equal(joined.log_scale.array, np.insert(arrays[2], 0, arrays[2][0, 0], axis=1))
    assert repr(joined) == "GaussianFactor(batch_shape=(2, 4), size=2, dtype=float64)"
    assert markov_product(factor[:0]).batch_shape == (0,)


def test_bad_input():
    chain, odd = GaussianFactor(*random_factors((3,), 2)), GaussianFactor(*random_factors((3,), 3))
    flat = GaussianFactor(np.zeros((3, 2, 2)), [0, 0])
    first_is_free = GaussianFactor(np.diag([0.0, 1]), np.zeros((3, 2)))
    with AdjointTape() as tape:
        product = markov_product(first_is_free)
    for message, call in {
        "semiring 'log' or 'max'": lambda: markov_product(chain, "real"),
        r"T > 0, not \(\)": lambda: markov_product(chain[0]),
        r"T > 0, not \(0,\)": lambda: markov_product(chain[:0]),
        "two states of equal size": lambda: markov_product(odd),
        "integral over a state diverges": lambda: markov_product(flat),
        "lack a prior": lambda: tape.adjoint(product, [first_is_free]),
        "mean: the integral diverges": lambda: flat.mean,
        "log_integral: the integral diverges": lambda: flat.log_integral,
        "over 2 and 3 numbers": lambda: chain + odd,
        r"do not broadcast: one factor's batch \(3,\)": lambda: chain + chain[:2],
        r"not \(2, 2\) and \(3,\)": lambda: GaussianFactor(np.eye(2), np.zeros(3)),
        r"log_scale's batch \(2,\)": lambda: GaussianFactor([[1]], [[0]] * 3, [0, 0]),
        r"not \(1, 2\), \(2,\) and": lambda: GaussianFactor.linear([[1, 1]], [0, 0], [[1]]),
        "covariance must be positive definite": lambda: GaussianFactor.linear([[1]], [0], [[-1]]),
        "at least one batch axis": lambda: GaussianFactor.concatenate([chain[0]]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="float64 and float32"):
        chain + GaussianFactor([[1, 0], [0, 1]], [0, 0])
    with pytest.raises(IndexError, match="too many indices"):
        chain[0, 0]
