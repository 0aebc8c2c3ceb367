"""Small helpers that many tests share."""

import chainer
import numpy as np


def host(value):
    array = value.array if isinstance(value, chainer.Variable) else value
    return np.asarray(chainer.backends.cuda.to_cpu(array))


def leaf(value, dtype=np.float32, device=None):
    array = np.array(value, dtype)
    return chainer.Variable(device.send(array) if device else array)


def slopes(y, *leaves, upstream=None):
    """The gradients of ``sum(upstream * y)``, on the host."""
    seed = np.broadcast_to(np.asarray(1 if upstream is None else upstream, y.dtype), y.shape)
    found = chainer.grad([y], leaves, [chainer.Variable(y.device.send(seed.copy()))])
    return [None if gradient is None else host(gradient) for gradient in found]
