"""Builds inputs for a family's row, and the answers that SciPy gives for them."""

import chainer
import numpy as np
import pytest
from scipy import optimize

from support import host
from support.families import FAMILIES
from support.rows import MOMENTS


def families(rows):
    return pytest.mark.parametrize("family", list(rows), ids=lambda family: family.name)


every_family = families(FAMILIES)

# How a kernel walks its arrays does not depend on its formula, and compiling takes a while. So of
# the scalar families only these try every layout and dtype on the backends that compile for each.
_REPRESENTATIVES = ("Bernoulli", "Normal", "Categorical", "Gamma", "Binomial-p", "Uniform-loc")


def on_backends(*compiled):
    """Parametrise ``family`` and ``device``: every family where a layout costs no compile."""

    def pairs():
        for family in FAMILIES:
            has_events = any(values.event_shape for values in family.parameters.values())
            chosen = has_events or family.name.startswith(_REPRESENTATIVES)
            for name in ["numpy", *compiled]:
                if chosen or name in ("numpy", "compiled", "gpu"):
                    marks = [pytest.mark.gpu] * (name == "gpu")
                    yield pytest.param(family, name, marks=marks, id=f"{name}-{family.name}")

    return pytest.mark.parametrize(("family", "device"), list(pairs()), indirect=["device"])


every_backend = on_backends("compiled", "specialised", "double", "gpu")

SCIPY_NAMES = {
    "cdf": "cdf",
    "log_cdf": "logcdf",
    "survival_function": "sf",
    "log_survival_function": "logsf",
    "icdf": "ppf",
    "mean": "mean",
    "variance": "var",
    "stddev": "std",
    "entropy": "entropy",
}


class Case:
    """Parameters of different shapes that broadcast to ``batch_shape``, and data for them."""

    def __init__(self, family, batch_shape=(2, 3), sample_shape=(2,), seed=0):
        rng = np.random.default_rng(seed)
        self.family, self.batch_shape = family, batch_shape
        shapes = [batch_shape, batch_shape[1:], (*batch_shape[:-1], 1)[: len(batch_shape)]]
        self.parameters = {
            name: values(rng, shapes[index % 3])
            for index, (name, values) in enumerate(family.parameters.items())
        }
        with chainer.using_config("chainprob_cpu_backend", "numpy"):
            dist = family.make(**self.parameters)
            self.x = host(dist.sample(sample_shape, rng))
        self.discrete = dist.domain.discrete
        self.q = rng.uniform(0.05, 0.95, self.x.shape).astype("f").astype("d")

    def data(self, method, dtype=np.float64):
        """A method's argument, or None for a property."""
        if method in MOMENTS:
            return None
        array = self.q if method == "icdf" else self.x
        return array.astype(dtype) if array.dtype.kind == "f" else array

    def leaves(self, dtype=np.float64, device=None):
        send = device.send if device else np.asarray
        return {k: chainer.Variable(send(v.astype(dtype))) for k, v in self.parameters.items()}

    def differentiable(self):
        """The parameters, with counts as integers so that finite differences leave them alone."""
        rows = self.family.parameters
        return {k: v.astype(int) if rows[k].count else v for k, v in self.parameters.items()}

    def member(self, index):
        return {
            name: np.broadcast_to(self.parameters[name], self.batch_shape + v.event_shape)[index]
            for name, v in self.family.parameters.items()
        }

    def expected(self, method, data):
        lead = () if data is None else data.shape[:1]
        answers = [
            self._answer(method, None if data is None else data[index], index[len(lead) :])
            for index in np.ndindex(*lead, *self.batch_shape)
        ]
        return np.reshape(answers, lead + self.batch_shape + np.shape(answers[0]))

    def _answer(self, method, x, index):
        parameters = self.member(index)
        arguments = () if x is None else (np.asarray(x, np.float64),)
        if method in self.family.expected:
            return self.family.expected[method](*arguments, **parameters)
        if method == "prob":
            return np.exp(self._answer("log_prob", x, index))
        frozen = self.family.reference(*parameters.values())
        if method == "mode":
            return _mode(frozen)
        density = "logpmf" if self.discrete else "logpdf"
        member = getattr(frozen, SCIPY_NAMES.get(method, density))
        with np.errstate(divide="ignore"):
            return member(*arguments) if callable(member) else member


def example(family):
    """One member of a family. Unlike a ``Case``, it runs no kernel."""
    rng = np.random.default_rng(0)
    return family.make(**{name: values(rng, ()) for name, values in family.parameters.items()})


def _mode(frozen):
    low, high = frozen.ppf([1e-12, 1 - 1e-4])
    if hasattr(frozen, "pmf"):
        values = np.arange(low, high + 1)
        return values[np.argmax(frozen.pmf(values))]

    def slope(x, step=1e-4):
        near, far = (frozen.logpdf(x + h) - frozen.logpdf(x - h) for h in (step, 2 * step))
        return 8 * near - far

    return optimize.brentq(slope, *frozen.ppf([0.01, 0.99]), xtol=1e-14)


def call(dist, method, data):
    member = getattr(dist, method)
    return member if data is None else member(data)
