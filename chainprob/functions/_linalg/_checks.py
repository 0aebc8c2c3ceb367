"""Say what is wrong with a matrix, and where in the batch."""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer.backends import cuda

from chainprob._arrays import first_index, quietly_on, should_validate, surely
from chainprob.functions._linalg import _stacks
from chainprob.kernels import Shape


def is_checked(array: Any, validate_args: bool | None) -> bool:
    return should_validate(validate_args, isinstance(array, np.ndarray))


def is_symmetric(matrices: Any) -> Any:
    """Which are as symmetric as positive definite matrices of their dtype have to be."""
    return _stacks.is_symmetric(matrices, _stacks.asymmetry_allowed(matrices.dtype), definite=True)


def check_square(what: str, shape: Shape) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{what} must be square in its last two axes, but has shape {shape}")


def require(ok: Any, what: str, matrices: Any, kind: str) -> None:
    """Raise for the first member that is not ``ok``.

    ``kind`` is "symmetric", "positive definite", "lower triangular", "upper triangular" or
    "factor", which is lower triangular with a positive diagonal.
    """
    if surely(ok):
        return
    with quietly_on(ok):
        index = first_index(~ok.reshape(matrices.shape[:-2]))
    if index is None:
        return
    with np.errstate(all="ignore"):
        fault, advice = _diagnose(cuda.to_cpu(matrices[index]), kind)
    place = f" at index {index} of the batch" if index else ""
    raise ValueError(f"{what} must {fault}{place}{advice and ': '}{advice}")


def _diagnose(matrix: np.ndarray, kind: str) -> tuple[str, str]:
    tolerance, matrix = _stacks.asymmetry_allowed(matrix.dtype), matrix.astype(np.float64)

    def entry(i: int, j: int) -> str:
        return f"entry [{i}, {j}] is {matrix[i, j]:.6g}"

    if not np.isfinite(matrix).all():
        return f"be finite, but {entry(*np.argwhere(~np.isfinite(matrix))[0])}", ""
    if kind in ("symmetric", "positive definite"):
        if not _stacks.is_symmetric(matrix, tolerance, definite=kind != "symmetric"):
            roots = np.sqrt(abs(matrix.diagonal())) if kind != "symmetric" else np.ones(len(matrix))
            gaps = np.nan_to_num(abs(matrix - matrix.T) / np.outer(roots, roots))
            i, j = map(int, np.unravel_index(np.argmax(gaps), gaps.shape))
            advice = "if only rounding is the cause, use chainprob.functions.symmetrize"
            return f"be symmetric, but {entry(i, j)} and {entry(j, i)}", advice
        least, most = np.linalg.eigvalsh(_stacks.symmetric_part(matrix))[[0, -1]]
        return (
            f"be positive definite, but its eigenvalues run from {least:.3g} to {most:.3g}",
            "if it is singular or spoilt by rounding, use chainprob.functions.add_diagonal",
        )
    side = "upper" if kind == "upper triangular" else "lower"
    stray = np.argwhere(np.tril(matrix, -1) if side == "upper" else np.triu(matrix, 1))
    if len(stray):
        return f"be {side} triangular, but {entry(*stray[0])}", ""
    if kind == "factor":
        i = int(np.argmax(matrix.diagonal() <= 0))
        return f"have a positive diagonal, but {entry(i, i)}", ""
    i = int(np.argmax(matrix.diagonal() == 0))
    return f"not be singular, but {entry(i, i)}", ""
