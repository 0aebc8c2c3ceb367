import collections
import operator
import sys

import numpy

from cupy.cuda import Device

counts = collections.Counter()


def wrap(value):
    """Reductions give 0-d device arrays, as in CuPy, never host scalars."""
    if isinstance(value, tuple | list):
        return tuple(map(wrap, value))
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    result = object.__new__(ndarray)
    result._host = numpy.asarray(value)
    return result


def unwrap(value):
    if isinstance(value, numpy.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def mirror(function):
    def on_device(*args, **options):
        counts["array operations"] += 1
        with numpy.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{k: unwrap(v) for k, v in options.items()}))

    return on_device


def _index(index):
    """CuPy uploads host index arrays, and must wait to learn how many a mask selects."""
    items = index if isinstance(index, tuple) else (index,)
    counts["syncs"] += sum(isinstance(i, ndarray) and i.dtype == bool for i in items)
    return tuple(i._host if isinstance(i, ndarray) else i for i in items)


class ndarray:
    __array_ufunc__ = None
    __array_priority__ = 100
    __hash__ = None
    device = Device(0)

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
        return wrap(self._host[_index(index)])

    def __setitem__(self, index, value):
        self._host[_index(index)] = unwrap(value)

    def scatter_add(self, index, value):
        numpy.add.at(self._host, _index(index), unwrap(value))

    def __reduce__(self):
        return wrap, (self.get(),)

    def __repr__(self):
        return f"<device array {self.dtype} {self.shape}>"


ATTRIBUTES = "T dtype flags itemsize nbytes ndim shape size strides".split()
METHODS = """
all any argmax argmin astype copy cumsum diagonal dot fill flatten max mean min prod ravel reshape
squeeze sum swapaxes take transpose
""".split()

for _name in ATTRIBUTES:
    setattr(ndarray, _name, property(lambda self, n=_name: wrap(getattr(self._host, n))))
for _name in METHODS:
    setattr(ndarray, _name, mirror(getattr(numpy.ndarray, _name)))
for _name in "abs neg invert lt le gt ge eq ne".split():
    setattr(ndarray, f"__{_name}__", mirror(getattr(operator, f"__{_name}__")))


def _binary(function):
    def apply(a, b):
        if hasattr(a, "node") or hasattr(b, "node"):  # leave it to the Variable
            return NotImplemented
        return mirror(function)(a, b)

    return apply


for _name in "add sub mul truediv floordiv mod pow and or matmul".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _binary(_function))
    setattr(ndarray, f"__r{_name}__", _binary(lambda a, b, f=_function: f(b, a)))
    setattr(ndarray, f"__i{_name}__", _binary(getattr(operator, f"__i{_name}__")))
