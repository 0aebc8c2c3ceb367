"""The limit on what a contraction may allocate."""

import math
import numbers

import chainer

if not hasattr(chainer.global_config, "chainprob_max_elements"):
    chainer.global_config.chainprob_max_elements = 2**28


def max_elements() -> float:
    limit = chainer.config.chainprob_max_elements
    if not isinstance(limit, numbers.Real) or not float(limit) >= 1:
        raise ValueError(f"chainprob_max_elements must be a number of at least 1, not {limit!r}")
    return limit  # type: ignore[return-value]


def check_size(owner: str, size: int, what: str = "the largest intermediate") -> None:
    if size > max_elements():
        count = f"{size:,}" if size < 10**18 else f"about 10^{round(math.log10(size))}"
        raise ValueError(
            f"{owner}: {what} would have {count} elements, which passes the limit of "
            f"{int(max_elements()):,}; set chainer.config.chainprob_max_elements to allow it"
        )
