"""The Kalman filter, for noises of any rank and first states of any width.

An ordinary filter loses digits to a wide first state, and cannot start from a diffuse one. So the
filter starts from only as much of it as the noises' own size, and the rest is a regression:

    z[0] = loc + noise of ordinary size + B @ coefficients

The columns of B pass through the filter like data, and the coefficients are then fitted by
orthogonal rotations. Their prior is standard normal, or flat where the state is diffuse.
"""

from chainprob.functions._kalman.blocks import placed
from chainprob.functions._kalman.filter import Filter
from chainprob.functions._kalman.likelihood import KalmanLogProb
from chainprob.functions._kalman.moments import CANCELLED, Moments
from chainprob.functions._kalman.regression import inverse_root
from chainprob.functions._kalman.semidefinite import semidefinite_root
from chainprob.functions._kalman.stationary import settled
from chainprob.functions._kalman.system import Form, System, root_of, square, triangle

__all__ = [
    "CANCELLED",
    "Filter",
    "Form",
    "KalmanLogProb",
    "Moments",
    "System",
    "inverse_root",
    "placed",
    "root_of",
    "semidefinite_root",
    "settled",
    "square",
    "triangle",
]
