"""Building blocks for models of one time series. Add them with ``+``, and call ``model``."""

from chainprob.timeseries._components import Components, arma, level, regression, seasonal, trend
from chainprob.timeseries._model import StructuralModel

__all__ = ["Components", "StructuralModel", "arma", "level", "regression", "seasonal", "trend"]
