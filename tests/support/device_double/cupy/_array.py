import operator
import sys

import numpy

from cupy._device import Device, counts, require

# These launch no kernel, so they work on any device, unless they have to copy.
VIEWS = """
atleast_1d broadcast_arrays broadcast_to diagonal expand_dims flip moveaxis ravel reshape rollaxis
squeeze swapaxes transpose
""".split()
# These move bits. All else is arithmetic, for which CuPy's compiler flushes float32 subnormals.
MOVES = """
ascontiguousarray concatenate copyto empty empty_like fill flatten full full_like stack take
take_along_axis tril triu where
""".split()
BINARY = "add sub mul truediv floordiv mod pow and or xor matmul".split()
ARITHMETIC = [*BINARY, *"clip fmax fmin maximum minimum multiply subtract where".split()]
_FLOAT32 = numpy.finfo(numpy.float32)


def wrap(value, device=None):
    """Reductions give 0-d device arrays, as in CuPy, never host scalars."""
    if isinstance(value, tuple | list):
        return tuple(wrap(item, device) for item in value)
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    result = object.__new__(ndarray)
    result._host, result.device = numpy.asarray(value), Device(device)
    return result


def unwrap(value, flush=False):
    if isinstance(value, numpy.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(unwrap(item, flush) for item in value)
    if not isinstance(value, ndarray):
        return value
    return _flushed(value._host) if flush else value._host


def _arrays_in(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, ndarray) else []


def require_current(*values):
    for array in _arrays_in(values):
        require(array.device.id)


def _flushed(x):
    if getattr(x, "dtype", None) != numpy.float32:
        return x
    subnormal = (abs(x) < _FLOAT32.tiny) & (x != 0)
    return numpy.where(subnormal, x * numpy.float32(0), x) if subnormal.any() else x


def _refuse_what_versions_promote_differently(args):
    """CuPy 13 promotes a scalar by its value, as NumPy 1 did, and CuPy 14 by its type."""
    floats = [a.dtype for a in _arrays_in(args) if a.dtype.kind == "f"]
    if not floats or numpy.float64 in floats:
        return
    for x in args:
        is_too_large = type(x) is float and float(numpy.finfo(max(floats)).max) < abs(x) < numpy.inf
        if is_too_large or type(x) is numpy.float64:
            raise TypeError(f"CuPy 13 and 14 disagree on the type of {max(floats)} with {x!r}")


def mirror(function):
    name = function.__name__
    in_place = name == "at" or (name[0] == "i" and name[1:] in BINARY)

    def on_device(*args, **options):
        counts["array operations"] += 1
        if name != "where" and {"initial", "where"} & set(options):
            raise TypeError(f"CuPy's {name} takes neither initial nor where")
        is_arithmetic = name not in VIEWS + MOVES
        if name == "astype":
            is_arithmetic = args[0].dtype != (args[1] if args[1:] else options["dtype"])
        given = list(unwrap(args, is_arithmetic))
        if in_place:
            given[0] = unwrap(args[0])
        with numpy.errstate(all="ignore"):
            result = function(*given, **{k: unwrap(v) for k, v in options.items()})
        first = result[0] if name == "broadcast_arrays" else result
        if name in (*VIEWS, "astype") and _is_view(first, given[0]):
            return wrap(result, args[0].device.id)
        require_current(args, list(options.values()))
        if getattr(result, "dtype", numpy.dtype(bool)).kind == "f" and name in ARITHMETIC:
            _refuse_what_versions_promote_differently(args)
        if is_arithmetic and (flushed := _flushed(result)) is not result:
            if not isinstance(result, numpy.ndarray):
                return wrap(flushed)
            result[...] = flushed
        return wrap(result)

    return on_device


def _is_view(result, source):
    return isinstance(source, numpy.ndarray) and (
        not source.size or not result.size or numpy.may_share_memory(result, source)
    )


def _index(array, index):
    """CuPy uploads host index arrays, and must wait to learn how many a mask selects."""
    items = index if isinstance(index, tuple) else (index,)
    counts["syncs"] += sum(isinstance(i, ndarray) and i.dtype == bool for i in items)
    counts["uploads"] += sum(isinstance(i, numpy.ndarray | list) for i in items)
    if any(isinstance(i, ndarray | numpy.ndarray | list) for i in items):
        require_current(array, items)
    return tuple(i._host if isinstance(i, ndarray) else i for i in items)


class ndarray:
    __array_ufunc__ = None
    __array_priority__ = 100
    __hash__ = None

    def __array__(self, *args, **options):
        raise TypeError("a device array was silently converted to NumPy")

    def get(self, stream=None):
        counts["syncs"] += 1
        return self._host.copy()

    def item(self):
        return self.get().item()

    def _scalar(self, kind):
        # Chainer's debug mode and reporters read scalars back; chainprob must say so with get().
        if not sys._getframe(2).f_globals["__name__"].startswith("chainer."):
            raise TypeError("a device value was silently read on the host")
        return kind(self.get().item())

    def __bool__(self):
        return self._scalar(bool)

    def __float__(self):
        return self._scalar(float)

    def __int__(self):
        return self._scalar(int)

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return wrap(self._host[_index(self, index)], self.device.id)

    def __setitem__(self, index, value):
        require_current(self, value)
        self._host[_index(self, index)] = unwrap(value, getattr(value, "dtype", None) != self.dtype)

    def scatter_add(self, index, value):
        require_current(self, value)
        numpy.add.at(self._host, _index(self, index), unwrap(value, True))

    def copy(self, order="C"):
        """Onto the current device, wherever the array is."""
        counts["array operations"] += 1
        return wrap(self._host.copy(order))

    def __deepcopy__(self, memo):
        return wrap(self._host.copy(), self.device.id)

    def __reduce__(self):
        return wrap, (self.get(),)

    def __repr__(self):
        return f"<device array {self.dtype} {self.shape}>"


ATTRIBUTES = "T dtype flags itemsize nbytes ndim shape size strides".split()
METHODS = """
all any argmax argmin astype cumsum diagonal dot fill flatten max mean min prod ravel reshape
squeeze sum swapaxes take transpose
""".split()

for _name in ATTRIBUTES:
    setattr(ndarray, _name, property(lambda a, n=_name: wrap(getattr(a._host, n), a.device.id)))
for _name in METHODS:
    setattr(ndarray, _name, mirror(getattr(numpy.ndarray, _name)))
for _name in "abs neg invert lt le gt ge eq ne".split():
    setattr(ndarray, f"__{_name}__", mirror(getattr(operator, f"__{_name}__")))


def _binary(function, *, reflected=False):
    function = mirror(function)

    def apply(a, b):
        if hasattr(a, "node") or hasattr(b, "node"):  # leave it to the Variable
            return NotImplemented
        return function(b, a) if reflected else function(a, b)

    return apply


for _name in BINARY:
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _binary(_function))
    setattr(ndarray, f"__r{_name}__", _binary(_function, reflected=True))
    setattr(ndarray, f"__i{_name}__", _binary(getattr(operator, f"__i{_name}__")))
