"""What the tests of Links share."""

import chainer
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def plain_numpy():
    """Spares the compiler, unless a test asks for a backend."""
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        yield


def shaken(link, amount=0.3, seed=0):
    """``link``, with noise added to every Parameter."""
    rng = np.random.default_rng(seed)
    for parameter in link.params():
        parameter.array += (amount * rng.normal(size=parameter.shape)).astype(parameter.dtype)
    return link
