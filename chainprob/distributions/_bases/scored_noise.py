"""The base of scalar families whose draws can saturate, and so are scored from their noise."""

from typing import Any

from chainer import Variable

from chainprob._random import Noise
from chainprob.distributions._bases.at_points import AtPoints
from chainprob.kernels import Shape


def keeps_methods(d: Any, family: type) -> bool:
    """Whether ``d`` draws and scores as ``family`` does, which a user's subclass may not."""
    names = ("sample", "sample_n", "log_prob")
    return all(getattr(type(d), name) is getattr(family, name) for name in names)


class ScoredByNoise(AtPoints):
    """A subclass defines ``_noise``, and the fused ``_from_noise`` and ``_log_prob_from_noise``."""

    has_rsample = True
    _from_noise: Any
    _log_prob_from_noise: Any

    def _noise(self, shape: Shape, noise: Noise) -> Any:
        raise NotImplementedError

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(self._noise(shape, noise))

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        """Return a sample, and the log density that it had before rounding."""
        family = next(cls for cls in type(self).__mro__ if "_log_prob_from_noise" in vars(cls))
        if not keeps_methods(self, family):
            return super().sample_and_log_prob(sample_shape, rng)
        noise = self._noise(*self._noise_for(sample_shape, rng))
        return self._from_noise(noise), self._log_prob_from_noise(noise)
