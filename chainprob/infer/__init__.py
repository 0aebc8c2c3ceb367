"""From a log density to draws from it, or to its mode with standard errors."""

from chainprob.infer._laplace import Laplace, laplace
from chainprob.infer._nuts import nuts
from chainprob.infer._predictive import predictive
from chainprob.infer._warnings import InferenceWarning

__all__ = ["InferenceWarning", "Laplace", "laplace", "nuts", "predictive"]
