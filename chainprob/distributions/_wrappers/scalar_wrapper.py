"""The base of wrappers that reshape one distribution of scalars."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import chainer
from chainer import Variable

from chainprob._arrays import ArrayLike, as_shape
from chainprob._distribution import Distribution, draw
from chainprob._random import Noise
from chainprob.distributions._laws import methods
from chainprob.distributions._laws.law import Law
from chainprob.distributions._laws.quantiles import icdf
from chainprob.distributions._wrappers.base import Wrapper
from chainprob.functions import as_dtype


def tail_method(name: str) -> Any:
    def method(self: Wrapper, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, name)
        with d._context(x) as context:
            return methods.tail(d._law(context.wide), name, x, d._dtype)

    method.__name__, method.__doc__ = name, getattr(Distribution, name).__doc__
    return method


def _moment(name: str) -> Any:
    def read(self: ScalarWrapper) -> Variable:
        with self._context() as context:
            law = self._law(context.wide)
            law.kept = law.kept if name == "entropy" else None
            return methods.finished(law, law.moment(name), self._dtype)

    return property(read, doc=getattr(Distribution, name).__doc__)


class ScalarWrapper(Wrapper):
    """A subclass defines ``_law``, ``domain`` and ``sample_n``."""

    _law: Any

    def __init__(
        self,
        base: chainer.Distribution,
        parameters: Mapping[str, ArrayLike],
        validate_args: bool | None,
    ) -> None:
        super().__init__({"base": base}, parameters, validate_args)

    def _check_event_shapes(self) -> None:
        base = self._parts["base"]
        if base.event_shape:
            raise ValueError(
                f"{type(self).__name__}: base must be a distribution of scalars, but has event "
                f"shape {base.event_shape} and batch shape {base.batch_shape}; "
                "wrap the scalars first, and then join them with Independent"
            )

    @property
    def base(self) -> Any:
        """The distribution that is wrapped."""
        return self._as_given("base")

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, "log_prob")
        with d._context(x) as context:
            return methods.log_prob(d._law(context), x, d._dtype)

    cdf = tail_method("cdf")
    log_cdf = tail_method("log_cdf")
    survival_function = tail_method("survival_function")
    log_survival_function = tail_method("log_survival_function")

    def icdf(self, x: ArrayLike) -> Variable:
        d, q = self._read_data(x, "icdf")
        with d._context() as context:
            return d._to_batch(as_dtype(icdf(d._law(context.wide), q), d._dtype))

    mean = _moment("mean")
    variance = _moment("variance")
    entropy = _moment("entropy")

    def _uniform(self, n: int, rng: Any) -> Variable:
        shape = as_shape(n, "n") + self._batch_shape
        uniform = Noise(self._parameters.device, rng).uniform(shape)
        return Variable(uniform, requires_grad=False)

    def _draw_unwrapped(self, base: Any, law: Law, n: int, rng: Any) -> Variable:
        """Draws that follow the base's cdf, which those of an angle do not: they are wrapped."""
        return draw(base, (n,), rng) if law.turn is None else icdf(law, self._uniform(n, rng))
