"""Planted faults, each of which the message must point at."""

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_distribution, check_equivalent

from support import leaf


class Bare(chainprob.Distribution):
    """A normal vector or scalar, with hooks for faults."""

    spread, offset, event = 1, 0, False

    def __init__(self):
        self.scale = leaf([1.5, 0.5], float)

    def sample_n(self, n):
        return self.scale * (self.spread * np.random.standard_normal((n, 2)))

    def log_prob(self, x):
        value = -0.5 * (x / self.scale) ** 2 - F.log(self.scale * np.sqrt(2 * np.pi))
        return (F.sum(value, axis=-1) if self.event else value) + self.offset


class Stated(Bare):
    has_rsample = True
    mean = property(lambda self: self.scale * 0)
    variance = property(lambda self: self.scale**2)


class Loaded(D.Categorical):
    def sample_n(self, n):
        return D.Categorical([0.22, 0.28, 0.5]).sample_n(n)


def faulty(base, **faults):
    return type("Faulty", (base,), faults)


@pytest.mark.parametrize("cls", [Bare, Stated, faulty(Bare, event=True)])
def test_right_classes_pass_and_are_left_alone(cls):
    dist = cls()
    np.random.seed(3)
    check_distribution(dist, order=2)
    assert np.random.random() == np.random.RandomState(3).random()
    check_equivalent([dist.scale, dist.scale.grad], [np.array([1.5, 0.5]), None], rtol=0)


def detached_scale(self, x):
    return Bare.log_prob(self, x) - F.log(self.scale) + np.log(self.scale.array)


def detached_draws(self, n):
    return Bare.sample_n(self, n).array


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (faulty(Stated, spread=1.05), r"samples' variance at \(0,\) is 2\.\d+ .* states 2\.25"),
        (faulty(Bare, spread=1.15), r"do not follow log_prob: .* variance [23]\..* variance 2\.2"),
        (faulty(Bare, spread=1.1, event=True), "do not follow log_prob: .* variance along"),
        (faulty(Bare, offset=0.01), r"not normalised: it integrates to 1\.0(1|09)"),
        (faulty(Bare, offset=0.01, event=True), "not normalised"),
        (faulty(Stated, mean=property(lambda self: self.scale * 0.1)), "samples' mean"),
        (faulty(Stated, mean=property(lambda self: self.scale[0])), r"mean has shape \(\), not"),
        (faulty(Stated, entropy=property(lambda self: F.log(self.scale))), "samples' entropy"),
        (faulty(Stated, cdf=lambda self, x: F.ndtr(chainer.as_variable(x))), r"cdf\(.*log_prob"),
        (faulty(Bare, log_prob=detached_scale), r"gradient of log_prob is wrong.*'scale'"),
        (faulty(Stated, sample_n=detached_draws), "pathwise gradient of the variance by scale"),
        (lambda: Loaded([0.25, 0.25, 0.5]), "was drawn|samples' variance|samples' mean"),
    ],
)
def test_faults_are_caught(cls, message):
    with pytest.raises(AssertionError, match=message):
        check_distribution(cls())


def test_a_parameter_named_x_is_not_taken_for_the_data():
    class Shifted(chainprob.Distribution):
        def __init__(self, detached):
            self.x, self.detached = leaf(1, float), detached

        def sample_n(self, n):
            return self.x.array + np.random.standard_normal(n)

        def log_prob(self, x):
            centre = self.x.array if self.detached else self.x
            return -0.5 * (chainer.as_variable(x) - centre) ** 2 - 0.5 * np.log(2 * np.pi)

    check_distribution(Shifted(detached=False), samples=1000)
    with pytest.raises(AssertionError, match=r"gradient of log_prob is wrong.*'x #0'.* missing"):
        check_distribution(Shifted(detached=True), samples=1000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dist": D.Normal}, TypeError, "dist must be a distribution"),
        ({"samples": 2e3}, TypeError, "samples must be an int, not 2000.0"),
        ({"samples": 10}, ValueError, "at least 1000"),
        ({"order": 0}, ValueError, "order must be a positive integer, not 0"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"^check_distribution: .*{message}"):
        check_distribution(**{"dist": Bare(), **options})


def test_discrete_faults_with_no_moments_to_betray_them():
    class Die(chainprob.Distribution):
        def __init__(self, weights, mass):
            self.weights, self.mass = tuple(weights), mass

        def sample_n(self, n):
            return np.random.choice(3, n, p=self.weights)

        def log_prob(self, x):
            return chainer.Variable(np.full(x.shape, np.log(self.mass)))

    check_distribution(Die([1 / 3] * 3, 1 / 3))
    with pytest.raises(AssertionError, match=r"2\.0 was drawn"):
        check_distribution(Die([0.315, 0.315, 0.37], 1 / 3))
    with pytest.raises(AssertionError, match=r"sums to 0\.99"):
        check_distribution(Die([1 / 3] * 3, 0.33))


class Tobit(chainprob.Distribution):
    """A normal whose values below ``low`` are recorded as ``low``, with hooks for faults."""

    shift, offset, event = 0, 0, False

    def __init__(self):
        self.loc, self.low = leaf([0.5, -0.25], float), leaf(-0.5, float)

    def sample_n(self, n):
        draws = self.loc.array + self.shift + np.random.standard_normal((n, 2))
        return np.maximum(draws, self.low.array)

    def log_atom(self):
        return F.log_ndtr(self.low - self.loc)

    def log_prob(self, x):
        x = chainer.as_variable(x)
        density = -0.5 * (x - self.loc) ** 2 - 0.5 * np.log(2 * np.pi) + self.offset
        value = F.where(
            x.array == self.low.array, F.broadcast_to(self.log_atom(), x.shape), density
        )
        value = F.where(x.array < self.low.array, np.full(x.shape, -np.inf), value)
        return F.sum(value, axis=-1) if self.event else value


def density_at_the_bound(self):
    return -0.5 * (self.low - self.loc) ** 2 - 0.5 * np.log(2 * np.pi)


def detached_atom(self):
    return chainer.Variable(Tobit.log_atom(self).array)


def cdf_without_the_atom(self, x):
    return F.ndtr(x - self.loc) * (chainer.as_variable(x).array > self.low.array)


@pytest.mark.parametrize("event", [False, True])
def test_a_density_with_an_atom_passes(event):
    check_distribution(faulty(Tobit, event=event)(), order=2)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"log_atom": density_at_the_bound}, r"-0\.5 was drawn 3\d\d\d times, where about 4839"),
        ({"log_atom": density_at_the_bound, "event": True}, "do not follow|not normalised"),
        ({"shift": 0.1}, r"-0\.5 was drawn"),
        ({"offset": 0.01}, r"integrates to 1\.008"),
        ({"offset": 0.05, "event": True}, "do not follow|not normalised"),
        ({"cdf": cdf_without_the_atom}, r"cdf\(-0\.5\) is 0, but log_prob gives 0\.1586"),
        ({"log_atom": detached_atom}, r"gradient of log_prob is wrong.*'loc'"),
        ({"log_atom": detached_atom, "event": True}, r"gradient of log_prob is wrong.*'loc'"),
    ],
)
def test_faults_at_and_beside_an_atom_are_caught(faults, message):
    with pytest.raises(AssertionError, match=message):
        check_distribution(faulty(Tobit, **faults)())


def test_draws_that_tie_by_rounding_are_no_atoms():
    def far(self, n):
        return (100 + Bare.sample_n(self, n).array).astype(np.float32).astype(float)

    dist = faulty(Bare, sample_n=far, log_prob=lambda self, x: Bare.log_prob(self, x - 100))()
    assert len(np.unique(dist.sample_n(20000)[:, 1])) < 19500
    check_distribution(dist)


def detached_at_the_bounds(self, x):
    value, x = D.Censored.log_prob(self, x), chainer.as_variable(x)
    return F.where(x.array == self.high.array, value.array, value)


def unnormalised(self, x):
    inside = np.isfinite(D.Truncated.log_prob(self, x).array)
    value = self.base.log_prob(x)
    return F.where(inside, value, np.full(inside.shape, -np.inf, value.dtype))


def detached_normaliser(self, x):
    value = unnormalised(self, x)
    return value + np.nan_to_num(D.Truncated.log_prob(self, x).array - value.array)


def without_the_lowest(self, n):
    return D.Truncated(self.base, 3, 6).sample_n(n)


def censored(**faults):
    return faulty(D.Censored, **faults)(D.Normal(0.5, 1), -0.5, 1.25)


def truncated_counts(**faults):
    return faulty(D.Truncated, **faults)(D.Poisson(3), 2, 6)


@pytest.mark.parametrize("make", [censored, truncated_counts])
@pytest.mark.exhaustive
def test_bounds_that_move_atoms_pass(make):
    check_distribution(make(), samples=4000)


@pytest.mark.parametrize(
    ("make", "faults", "message"),
    [
        (censored, {"log_prob": lambda self, x: self.base.log_prob(x)}, r"-0\.5 was drawn"),
        (censored, {"mean": property(lambda self: self.base.mean)}, "samples' mean"),
        (censored, {"log_prob": detached_at_the_bounds}, "gradient of log_prob is wrong.*'loc'"),
        (truncated_counts, {"log_prob": unnormalised}, r"not normalised: it sums to 0\.76734"),
        (truncated_counts, {"log_prob": detached_normaliser}, "gradient of log_prob.*'lam'"),
        (truncated_counts, {"sample_n": without_the_lowest}, "samples' mean"),
    ],
)
def test_wrong_wrappers_are_caught(make, faults, message):
    with pytest.raises(AssertionError, match=message):
        check_distribution(make(**faults))


def test_on_a_gpu(gpu):
    dist = D.Normal(leaf([0.5], device=gpu), 2)
    check_distribution(dist, samples=2000)
    biased = faulty(D.Normal, mean=property(lambda self: self.loc + 1))(dist.loc, 2)
    with pytest.raises(AssertionError, match="mean"):
        check_distribution(biased, samples=2000)
