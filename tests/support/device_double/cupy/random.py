import numpy

from cupy._array import mirror

SAMPLERS = ["binomial", "poisson", "random", "standard_gamma", "standard_normal"]


class Generator:
    def __init__(self, seed=None):
        source = numpy.random.default_rng(seed)
        for name in [*SAMPLERS, "integers"]:
            setattr(self, name, mirror(getattr(source, name)))


class RandomState(Generator):
    pass


default_rng = Generator
_state = [RandomState()]


def get_random_state():
    return _state[0]


def set_random_state(state):
    _state[0] = state


def seed(seed=None):
    set_random_state(RandomState(seed))


def __getattr__(name):
    if name not in SAMPLERS:
        raise AttributeError(name)
    return getattr(get_random_state(), name)
