"""Where released pickles look for what has moved. A class pickled by value names its bases."""

import sys

from chainprob.distributions._core import edges, fused, parametric
from chainprob.kernels import expr, formula

sys.modules.update(
    {
        "chainprob.distributions._edges": edges,
        "chainprob.distributions._fused": fused,
        "chainprob.distributions._parametric": parametric,
        "chainprob.kernels._expr": expr,
        "chainprob.kernels._formula": sys.modules[formula.__module__],
    }
)
