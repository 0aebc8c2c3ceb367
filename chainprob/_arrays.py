"""Turn what users pass into Variables of one dtype on one device, or say why not."""

from __future__ import annotations

import contextlib
import functools
import numbers
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._chainer_internals import array_of, new_variable, setting
from chainprob.kernels import LOADABLE, Shape, cast, without_repeats

ArrayLike: TypeAlias = Any
"""A Variable, an array, a (nested) list, a pandas object or a number."""

CPU = chainer.backend.CpuDevice()
_FEW = 1 << 16

if not hasattr(chainer.global_config, "chainprob_validate_args"):
    chainer.global_config.chainprob_validate_args = None


class Literal(NamedTuple):
    """Host numbers that adopt the dtype and device of the arrays beside them."""

    array: np.ndarray
    preferred: np.dtype | None = None  # for use when there are no such arrays

    @property
    def shape(self) -> Shape:
        return self.array.shape


Given: TypeAlias = "Variable | Literal"


class _SwapBytes(chainer.FunctionNode):
    """Changes the byte order. Chainer's own functions cannot differentiate a swapped array."""

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        return (inputs[0].astype(inputs[0].dtype.newbyteorder()),)

    def backward(self, indexes: Any, upstream: Any) -> tuple[Variable]:
        return _SwapBytes().apply(upstream)


class _FromMatrix(chainer.FunctionNode):
    """Views a ``numpy.matrix``, which always has two axes and its own ``*``, as an array."""

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        return (np.asarray(inputs[0]),)

    def backward(self, indexes: Any, upstream: Any) -> tuple[Variable]:
        return upstream


def type_name(cls: type) -> str:
    """For errors. Another library's class comes with its module if one we take has its name."""
    module, name = cls.__module__, cls.__name__
    if module.startswith("chainer.distributions"):
        return f"chainer.distributions.{name}"
    ours = ("chainprob.distributions", "chainprob.transforms", "chainprob.constraints")
    clashes = name == "Generator" or any(hasattr(sys.modules.get(m), name) for m in ours)
    return f"{module}.{name}" if clashes and not module.startswith("chainprob.") else name


def is_plain(array: Any) -> bool:
    """The common case, which needs no further check."""
    return type(array) is np.ndarray and array.dtype in LOADABLE


def read(value: ArrayLike, what: str) -> Given:
    """Check ``value``, which ``what`` names in errors. Arrays are shared, not copied."""
    if isinstance(value, Variable):
        if is_plain(array_of(value)):
            return value
        if value.array is None:
            raise ValueError(f"{what} is a Variable with no array: initialise it first")
        check_array(value.array, what)
        if value.dtype.isnative and not isinstance(value.array, np.matrix):
            return value
        with chainer.force_backprop_mode():
            if isinstance(value.array, np.matrix):
                (value,) = _FromMatrix().apply((value,))
            return value if value.dtype.isnative else _SwapBytes().apply((value,))[0]
    if is_plain(value):
        return new_variable(value, False)
    if value.__class__ in (float, int, bool):
        return Literal(np.array(value, np.float64))
    if isinstance(value, np.ndarray | cuda.ndarray):
        _refuse_masked(value, what)
        if isinstance(value, np.ndarray):
            value = _plain(np.asarray(value), what)
        check_array(value, what)
        return Variable(value, requires_grad=False)
    _check_items(value, what)
    try:
        array = np.array(value)
    except ValueError as error:
        raise ValueError(f"{what} is ragged: its rows must all have the same length") from error
    if array.dtype.kind == "O" and hasattr(value, "isna"):  # pandas takes None for missing too
        array[np.asarray(value.isna())] = np.nan
    array = _plain(array, what)
    check_array(array, what)
    has_dtype = array.dtype.kind == "f" and not isinstance(value, list | tuple)
    return Literal(array, array.dtype if has_dtype else None)


def check_array(array: Any, what: str) -> None:
    _refuse_masked(array, what)
    if not isinstance(array, np.ndarray | cuda.ndarray):
        raise TypeError(f"{what} must hold a NumPy or CuPy array, not {type(array).__name__}")
    if array.dtype.kind not in "fbiu" or array.dtype.itemsize > 8:
        names = {"c": "complex numbers", "U": "strings", "S": "strings"}
        found = names.get(array.dtype.kind, "values")
        raise TypeError(f"{what} must hold real numbers, not {found} of dtype {array.dtype}")


def _refuse_masked(value: Any, what: str) -> None:
    is_subclass = value.__class__ is not np.ndarray and isinstance(value, np.ndarray)
    if is_subclass and isinstance(value, np.ma.MaskedArray):  # numpy.ma is slow to import
        raise TypeError(
            f"{what} is a masked array, and its mask would be ignored: "
            "pass its filled() values, and mask the result"
        )


def _check_items(value: Any, what: str) -> None:
    _refuse_masked(value, what)
    if isinstance(value, Variable | cuda.ndarray):
        raise TypeError(
            f"{what} is a list of Variables or GPU arrays: join them with chainer.functions.stack"
        )
    if isinstance(value, list | tuple):
        for item in value:
            if type(item) is not float and type(item) is not int:
                _check_items(item, what)


def _plain(array: np.ndarray, what: str) -> np.ndarray:
    if array.dtype.kind == "O":
        missing = getattr(sys.modules.get("pandas"), "NA", np.nan)
        items = [np.nan if item is missing else item for item in array.flat]
        for item in items:
            if not isinstance(item, numbers.Real | np.bool_):
                found = "strings" if isinstance(item, str) else type_name(type(item))
                raise TypeError(f"{what} must hold real numbers, not {found}")
        return np.array(items, np.float64).reshape(array.shape)
    if array.dtype.kind == "f" and array.dtype.itemsize > 8:
        with np.errstate(all="ignore"):
            return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(native(array.dtype))


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def device_of(array: Any) -> Any:
    return CPU if isinstance(array, np.ndarray) else chainer.backend.get_device_from_array(array)


def on_device_of(array: Any) -> Any:
    """A context in which new arrays go where ``array`` is."""
    return cuda.DummyDevice if type(array) is np.ndarray else cuda.get_device_from_array(array)


def module_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else cuda.cupy


@contextlib.contextmanager
def quietly_on(array: Any) -> Iterator[Any]:
    """Work on the device of ``array``, with no warnings. Yields its array module."""
    with np.errstate(all="ignore"), cuda.get_device_from_array(array):
        yield module_of(array)


def surely(holds: Any) -> bool:
    """Whether all are true. A GPU is not asked, because the answer would have to be waited for."""
    if type(holds) is np.ndarray and holds.dtype.kind == "b" and holds.size < _FEW:
        return 0 not in holds.tobytes()  # several times as fast as all()
    return isinstance(holds, (np.ndarray, np.generic)) and bool(holds.all())


def should_validate(validate_args: bool | None, on_host: bool) -> bool:
    """Whether to check values. On a GPU a check waits for the device, so it has to be asked for."""
    if validate_args is not None:
        return bool(validate_args)
    default = setting("chainprob_validate_args")
    if default is None:
        return on_host or setting("debug")
    if default not in (True, False):
        raise ValueError(f"chainprob_validate_args must be True, False or None, not {default!r}")
    return bool(default)


def first_index(bad: Any) -> tuple[int, ...] | None:
    """The first place where an array of booleans is true. This waits for a GPU."""
    bad = bad if type(bad) is np.ndarray else np.asarray(cuda.to_cpu(bad))
    return tuple(map(int, np.unravel_index(bad.argmax(), bad.shape))) if bad.any() else None


def at_index(index: tuple[int, ...]) -> str:
    return f" at index {index}" if index else ""


def common_device(owner: str, given: Mapping[str, Given]) -> Any:
    """The device of the arrays among ``given``, or None if there are none."""
    found, first = None, ""
    for name, value in given.items():
        if isinstance(value, Variable):
            device = device_of(value.array)
            if found is None:
                found, first = device, name
            elif device is not found and device != found:
                raise TypeError(
                    f"{owner}: {first} is on {found.name} but {name} is on {device.name}; "
                    "move them to one device"
                )
    return found


def common_dtype(owner: str, given: Mapping[str, Given]) -> np.dtype | None:
    """The dtype of the float arrays among ``given``, or None if there are none."""
    found, first = None, ""
    for name, value in given.items():
        if isinstance(value, Variable) and value.dtype.kind == "f":
            dtype = value.dtype
            if found is None:
                found, first = dtype, name
            elif dtype != found:
                raise TypeError(
                    f"{owner}: {first} is {found} but {name} is {dtype}; cast them to one dtype"
                )
    return found


def is_float64(value: Given) -> bool:
    """Whether it came with that dtype, as plain numbers do not."""
    dtype = value.dtype if isinstance(value, Variable) else value.preferred
    return dtype is not None and dtype == np.float64


def default_dtype(given: Mapping[str, Given]) -> np.dtype:
    preferred = [v.preferred for v in given.values() if isinstance(v, Literal) and v.preferred]
    return np.result_type(*preferred) if preferred else chainer.get_dtype()


def constant(array: np.ndarray, device: Any) -> Variable:
    """Host numbers as a Variable on ``device``."""
    if device.xp is not np:
        with device.device:
            # A scalar travels as a kernel argument, with no copy to wait for.
            xp = device.xp
            array = xp.asarray(array) if array.ndim else xp.full((), array.item(), array.dtype)
    return new_variable(array, False)


def indices_beside(indices: np.ndarray, array: Any) -> Any:
    """A vector of host indices, for use on ``array``. A GPU gets each vector only once."""
    if isinstance(array, np.ndarray):
        return indices
    return _uploaded(indices.astype(np.int64).tobytes(), array.device.id)


@functools.lru_cache(maxsize=256)
def _uploaded(indices: bytes, device: int) -> Any:
    with cuda.Device(device):
        return cuda.cupy.asarray(np.frombuffer(indices, np.int64))


def as_float(value: Given, dtype: np.dtype, device: Any) -> Variable:
    if isinstance(value, Literal):
        return constant(cast(value.array, dtype), device)
    if value.dtype.kind == "f":
        return value
    return Variable(cast(value.array, dtype), requires_grad=False)


def as_floats(owner: str, values: Mapping[str, ArrayLike]) -> list[Variable]:
    """A function's arguments as float Variables of one dtype, on one device."""
    given = {name: read(value, f"{owner}: {name}") for name, value in values.items()}
    device = common_device(owner, given) or CPU
    dtype = common_dtype(owner, given) or default_dtype(given)
    return [as_float(value, dtype, device) for value in given.values()]


@functools.lru_cache(maxsize=1024)
def broadcast(shapes: tuple[Shape, ...]) -> Shape:
    return np.broadcast_shapes(*shapes)


def broadcast_shape(owner: str, shapes: Mapping[str, Shape]) -> Shape:
    try:
        return broadcast(tuple(shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{owner}: shapes do not broadcast: {listed}") from None


def as_shape(shape: Any, what: str) -> Shape:
    """A size or a sequence of sizes, as a tuple of ints."""
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not sizes:
        return ()
    if not all(isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError(f"{what} must be an int or a tuple of ints, not {shape!r}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"{what} must not be negative, but is {shape!r}")
    return tuple(map(int, sizes))


def fingerprint(array: Any) -> int:
    """A checksum of the contents, to notice a write in place."""
    host = np.ascontiguousarray(cuda.to_cpu(without_repeats(array)))
    return zlib.crc32(host.data)


def as_int(value: Any, what: str, least: int) -> int:
    """Check ``value``, which ``what`` names in errors."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{what} must be an int, not {value!r}")
    if value < least:
        bound = f"be at least {least}" if least else "not be negative"
        raise ValueError(f"{what} must {bound}, but is {value}")
    return int(value)
