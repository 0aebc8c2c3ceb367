"""Record define-by-run code once, and replay it as fused machine code."""

from chainprob._jit.escapes import JitError
from chainprob._jit.function import jit, jit_value_and_grad
from chainprob._jit.update import JitUpdater, jit_update
from chainprob._jit.vector import VectorGradient
