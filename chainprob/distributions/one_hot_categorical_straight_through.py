"""One-hot draws that carry the gradient of their probabilities."""

from chainer import Variable

from chainprob._random import Noise
from chainprob.distributions.one_hot_categorical import OneHotCategorical
from chainprob.distributions.relaxed_bernoulli import straight_through
from chainprob.functions import node_for
from chainprob.kernels import Shape


class OneHotCategoricalStraightThrough(OneHotCategorical):
    r"""A :class:`OneHotCategorical` whose draws have the gradient of ``p``.

    .. math:: P(x) = \prod_i p_i^{x_i}, \qquad \frac{\partial x}{\partial p} := I

    Draws are exactly one-hot. The gradient is biased, unless the loss is linear in the draw.

    >>> p = chainer.Variable(np.array([0.25, 0.75]))
    >>> x = D.OneHotCategoricalStraightThrough(p).sample()
    >>> F.sum(x * np.array([3.0, 5.0])).backward()
    >>> p.grad
    array([3., 5.])
    """

    has_rsample = True

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return node_for(straight_through).over([super()._draw(shape, noise), self._checked_p()])
