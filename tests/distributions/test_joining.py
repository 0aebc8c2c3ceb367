"""A stacked or concatenated distribution answers as its members do, side by side."""

import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from numpy.testing import assert_allclose

import chainprob
import chainprob.distributions as D
import chainprob.links as L
import chainprob.transforms as T
from chainprob import concatenate, stack
from chainprob.testing import check_distribution

from support import host, leaf, slopes
from support.cases import Case, every_family
from support.grid import always_quick
from support.recorded import check_like_eager, in_python


@pytest.fixture(autouse=True)
def _numpy(request):
    """Nothing here is a new kernel."""
    backend = "auto" if "jit" in request.node.name else "numpy"
    with chainer.using_config("chainprob_cpu_backend", backend):
        yield


def check_joined(join, members, axis, data, leaves=()):
    """``data`` have one axis of samples."""
    together = join(members, axis)
    axis = 1 + axis % len(together.batch_shape)
    glue = F.stack if join is stack else F.concat
    x = host(glue(data, axis))
    expected = glue([d.log_prob(own) for d, own in zip(members, data, strict=True)], axis)
    found = together.log_prob(x)
    assert (found.dtype, together.batch_shape) == (expected.dtype, expected.shape[1:])
    assert_allclose(host(found), host(expected), 1e-6 if found.dtype == "f" else 1e-12)
    if leaves:
        for ours, theirs in zip(slopes(found, *leaves), slopes(expected, *leaves), strict=True):
            assert_allclose(*(0 if g is None else g for g in (ours, theirs)), 1e-9, 1e-12)
    return together, x


@every_family
@always_quick
def test_every_family(family):
    cases = [Case(family, (2, 3), seed=seed) for seed in (0, 1)]
    leaves = [case.leaves() for case in cases]
    members, data = [family.make(**own) for own in leaves], [case.x for case in cases]
    flat = [value for own in leaves for value in own.values()]
    together, _ = check_joined(stack, members, -1, data)
    assert type(together) is type(members[0])
    members[1], data[1] = members[1][:, 1:], data[1][:, :, 1:]
    together, _ = check_joined(concatenate, members, 1, data, flat)
    assert type(together) is type(members[0])


@every_family
def test_members_with_no_batch_then_indexing_and_pickling(family):
    cases = [Case(family, (), seed=seed) for seed in range(3)]
    members = [family.make(**{k: v.tolist() for k, v in c.parameters.items()}) for c in cases]
    with chainer.using_config("dtype", np.dtype("d")):
        members += [family.make(**cases[0].leaves())]
    together = stack(members)
    again = pickle.loads(pickle.dumps(together[1:]))
    x = np.stack([case.x for case in cases[1:] + cases[:1]], 1)
    expected = [family.make(**c.leaves()).log_prob(c.x).array for c in cases[1:] + cases[:1]]
    assert_allclose(host(again.log_prob(x)).T, expected, 1e-9)
    assert together.sample(2).shape == (2, 4, *x.shape[2:])


class Shifted(chainprob.Distribution):
    def __init__(self, loc):
        self.loc = loc

    def sample_n(self, n):
        return self.loc + np.random.standard_normal((n, *self.loc.shape))

    def log_prob(self, x):
        return -0.5 * (x - self.loc) ** 2 - 0.5 * np.log(2 * np.pi)


LAYER = L.MaskedAutoregressive(2, 3, context_size=1, dtype="d")
for _parameter in LAYER.params():
    _parameter.array[...] = np.linspace(-1, 1, _parameter.size).reshape(_parameter.shape)
STANDARD = D.Independent(D.Normal(np.zeros(2), 1), 1)

KINDS = {
    "transformed": lambda v: D.TransformedDistribution(D.Gamma(v, 1), [T.Affine(v, -2), T.Exp()]),
    "vectors": lambda v: D.TransformedDistribution(
        STANDARD, [T.Affine(v[:, None], [1, 2]), T.StickBreaking()]
    ),
    "nested": lambda v: D.ZeroInflated(D.Truncated(D.Poisson(v), high=9), logit=v),
    "shared part": lambda v: D.MixtureSameFamily(
        D.Categorical([0.5, 0.5]), D.Normal(0, F.stack([v, 2 * v], 1))
    ),
    "sequence": lambda v: D.HiddenMarkovModel(
        F.stack([v, -v], 1), v[0] * np.eye(2), D.Normal(v[0] * np.arange(2.0), 1), 3
    ),
}
VIEWS = {
    "flow": lambda v: D.TransformedDistribution(STANDARD, LAYER.given(v[:, None])),
    "user's": Shifted,
    "Chainer's": lambda v: chainer.distributions.Uniform(low=v, high=2 * v),
    "wrapped user's": lambda v: D.ZeroInflated(Shifted(v), logit=v),
}


@pytest.mark.parametrize("name", KINDS | VIEWS)
def test_distributions_built_from_others(name):
    leaves, rng = [leaf([0.5, 1], "d"), leaf([2, 3], "d")], np.random.default_rng(0)
    members = [(KINDS | VIEWS)[name](v) for v in leaves]
    data = [host(D.Independent(d, 0).sample(3, rng)) for d in members]
    for join, axis in (stack, 0), (stack, 1), (concatenate, 0):
        together, _ = check_joined(join, members, axis, data, leaves)
        assert name in VIEWS or type(together) is type(members[0])
        x, log_prob = together.sample_and_log_prob(2, rng)
        assert_allclose(host(together.log_prob(x)), host(log_prob))
        assert together.domain.check(x.array).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["user's", "Chainer's"])
def test_a_view_is_a_whole_distribution(name):
    check_distribution(stack([VIEWS[name](leaf([v, 3], "d")) for v in (0.5, 2)], 1))


def test_plain_numbers_stay_plain_and_counts_keep_their_digits():
    both = stack([D.Normal(1e6, 0.01), D.Normal(1e6 + 0.02, 0.01)])
    assert_allclose(host(both.cdf(1e6 + 0.01)), [0.841345, 0.158655], 1e-5)
    assert chainprob.kl_divergence(both, D.Normal(np.zeros(2), 1)).dtype == "d"
    trials = stack([D.Binomial(np.array(2**24 + 1), leaf(0.5)), D.Binomial(3, 0.25)])
    assert (host(trials.n).tolist(), trials.mean.dtype) == ([2**24 + 1, 3], "f")


def test_a_shared_parameter_stays_unexpanded():
    tril = leaf(np.eye(3))
    both = stack(D.MultivariateNormal(np.full(3, v, "f"), scale_tril=tril) for v in (0, 1))
    assert both.scale_tril is tril


def test_on_a_gpu(gpu):
    both = stack(
        [D.Censored(D.Normal(leaf(v, "f", gpu), 1), v) for v in (0, 1)]
        + [D.Censored(D.Normal(2, 1), 2)]
    )
    assert both.xp is gpu.xp
    assert_allclose(host(both.cdf([0, 1, 2])), 0.5)
    with pytest.raises(
        TypeError, match=r"distributions\[0\].loc is on @cupy.*\[1\].loc is on @numpy"
    ):
        stack([D.Normal(leaf(0, "f", gpu), 1), D.Normal(leaf(0), 1)])


def test_under_jit():
    def score(a, b, scale, x):
        steps = [D.Independent(D.Normal(a, scale), 1), D.Independent(D.Normal(b, 1), 1)]
        return concatenate([stack(steps), stack(steps)[:1]]).log_prob(x)

    calls = [(leaf([v, 1]), leaf([2, v]), v, leaf([0, v])) for v in (0.5, 3.0)]
    assert not in_python(check_like_eager(score, *calls))


NORMAL, PAIR = D.Normal(0, 1), D.Normal([0, 1], 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: stack([]), ValueError, "at least one"),
        (lambda: stack(PAIR), TypeError, "a list of distributions, not one Normal"),
        (lambda: stack([NORMAL, 1]), TypeError, r"distributions\[1\] must be a distribution"),
        (lambda: stack([NORMAL], 0.5), TypeError, "axis must be an int"),
        (lambda: stack([PAIR], -3), ValueError, r"axis -3 .* \(2,\)"),
        (lambda: concatenate([NORMAL]), ValueError, "use stack"),
        (lambda: stack([NORMAL, PAIR]), ValueError, r"batch shape, .* \(\) .* \(2,\)"),
        (lambda: concatenate([PAIR[None], PAIR[:, None]]), ValueError, r"\(1, 2\) .* \(2, 1\)"),
        (lambda: stack([NORMAL, D.Laplace(0, 1)]), TypeError, "family, .* Normal .* Laplace"),
        (lambda: stack([NORMAL, D.Normal(0, log_scale=0)]), ValueError, "choice of.*log_scale"),
        (lambda: stack([D.Normal(leaf(0, t), 1) for t in "fd"]), TypeError, "float32 .* float64"),
        (
            lambda: stack([D.Categorical(logit=[0] * k) for k in (1, 3)]),
            ValueError,
            "axes of logit",
        ),
        (lambda: stack([D.Dirichlet([1] * k) for k in (2, 3)]), ValueError, "event shape"),
        (lambda: stack([D.Bernoulli(0.5, None, b) for b in (0, 1)]), ValueError, "binary_check"),
        (
            lambda: stack([D.Censored(d, 0) for d in (NORMAL, D.Gumbel(0, 1))]),
            TypeError,
            "base's family",
        ),
        (
            lambda: stack([D.TransformedDistribution(NORMAL, t) for t in (T.Exp(), T.Tanh())]),
            ValueError,
            "transforms, .*Exp.*Tanh",
        ),
    ],
)
def test_mismatches(call, error, message):
    with pytest.raises(error, match=message):
        call()
