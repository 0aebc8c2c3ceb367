"""Expressions about a saved object, whose results are stored beside it as plain data."""

import chainer
import numpy as np

from chainprob._cache import reachable


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value.array) if isinstance(value, chainer.Variable) else value


def gradients(y, holder):
    """By each Variable in ``holder`` that has one, in order of size."""
    found = {id(v): v for _, v in reachable(holder) if getattr(v, "requires_grad", False)}
    slopes = chainer.grad([chainer.functions.sum(y)], list(found.values())) if found else []
    return np.sort(np.concatenate([[], *(g.array.ravel() for g in slopes if g is not None)]))


def read(expression, it, x):
    """The value of ``expression``, in which ``it`` is the object and ``x`` its data."""
    names = {"chainer": chainer, "np": np, "gradients": gradients, "it": it, "x": x}
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        return plain(eval(expression, names))
