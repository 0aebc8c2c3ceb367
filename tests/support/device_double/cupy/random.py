import numpy

from cupy._array import mirror
from cupy._device import current

SAMPLERS = "random", "standard_normal", "standard_exponential"


class Generator:
    """Belongs to the device that was current when it was made."""

    def __init__(self, seed=None):
        self._source, self._device = numpy.random.default_rng(seed), current()

    def __getattr__(self, name):
        if name not in (*SAMPLERS, "integers"):
            raise AttributeError(name)
        sampler = getattr(self._source, name)

        def draw(*args, **options):
            if current() != self._device:
                raise RuntimeError("the generator's state is on another device")
            return sampler(*args, **options)

        return mirror(draw)


class RandomState(Generator):
    pass


default_rng = Generator
_states = {}


def get_random_state():
    if current() not in _states:
        seed()
    return _states[current()]


def set_random_state(state):
    _states[current()] = state


def seed(seed=None):
    set_random_state(RandomState(seed))


def __getattr__(name):
    if name not in SAMPLERS:
        raise AttributeError(name)
    return getattr(get_random_state(), name)
