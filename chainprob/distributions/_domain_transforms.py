"""Rules of ``transform_to`` for the supports that only distributions define."""

import numpy as np

from chainprob.constraints import Constraint, Interval
from chainprob.distributions._domains import Union
from chainprob.distributions._pushforward import Image
from chainprob.distributions.hidden_markov_model import _EmittedByAnyState
from chainprob.transforms import Compose, Transform, supports, transform_to


@transform_to.register
def _(constraint: Union) -> Transform:
    for member in constraint.members if not constraint.stacked else ():
        if all(supports.covers(member, other) for other in constraint.members):
            return transform_to(member)
    return transform_to.dispatch(Constraint)(constraint)  # there may be gaps


@transform_to.register
def _(constraint: Image) -> Transform:
    of = constraint.pushforward
    return Compose([transform_to(supports.with_rank(of.supports[0], of.ranks[0])), of.chain])


@transform_to.register
def _(constraint: _EmittedByAnyState) -> Transform:
    step = supports.of_elements(constraint.base)
    if isinstance(step, Interval) and (np.ndim(step.low) or np.ndim(step.high)):
        return transform_to.dispatch(Constraint)(constraint)  # a union, which may have gaps
    return transform_to(supports.with_rank(step, constraint.event_ndim))
