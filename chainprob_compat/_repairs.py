"""What is broken in each of Chainer's modules, and its repair.

No repair edits a file of Chainer's or leaves a change in NumPy.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_SCTYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "float": [np.float16, np.float32, np.float64, np.longdouble],
}


class Repair(NamedTuple):
    """How to load one module."""

    #: Called with the module. It may be called twice, which must do no harm.
    once_loaded: Callable[[Any], None] = lambda _module: None
    #: Provides what the module's top level needs, and takes it away again.
    while_loading: Callable[[], AbstractContextManager[None]] = nullcontext
    #: False if ``once_loaded`` supplies the module's whole content.
    run_source: bool = True


class _NumpyWith:
    """NumPy as one function sees it, with a few attributes added or replaced."""

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _rebind(owner: object, name: str, **new_globals: object) -> None:
    """Replace the function ``owner.name`` by a copy that sees ``new_globals``.

    Changing the module's own ``numpy`` instead would break its ``xp is numpy`` tests.
    """
    old = getattr(owner, name, None)
    if old is None:  # The user's own Chainer may be an older one.
        return
    new = FunctionType(
        old.__code__, old.__globals__ | new_globals, name, old.__defaults__, old.__closure__
    )
    setattr(owner, name, functools.update_wrapper(new, old))


@contextmanager
def _lend(namespace: dict[str, Any], name: str, value: object) -> Iterator[None]:
    """Set ``namespace[name]`` for the length of a ``with`` block."""
    absent = object()
    previous = namespace.get(name, absent)
    namespace[name] = value
    try:
        yield
    finally:
        if previous is absent:
            del namespace[name]
        else:
            namespace[name] = previous


def _lend_sctypes() -> AbstractContextManager[None]:
    return _lend(vars(np), "sctypes", vars(np).get("sctypes", _SCTYPES))


def _lend_pkg_resources() -> AbstractContextManager[None]:
    # Even where the real one survives, importing it warns.
    from chainprob_compat import _pkg_resources

    return _lend(sys.modules, "pkg_resources", _pkg_resources)


def _skip_environment_check(module: Any) -> None:
    # The original needs numpy.distutils and pkg_resources, and rejects every CuPy after 7.
    module.check = lambda: None


def _restore_sctypes(module: ModuleType) -> None:
    _rebind(module.AsStridedGrad, "forward", np=_NumpyWith(sctypes=_SCTYPES))


def _restore_float_alias(module: ModuleType) -> None:
    _rebind(module, "compute_indices_and_weights", numpy=_NumpyWith(float=float))


def _restore_meshgrid_list(module: ModuleType) -> None:
    def meshgrid(*axes: Any, **options: Any) -> list[Any]:
        return list(np.meshgrid(*axes, **options))

    _rebind(module.Categorical, "log_prob", numpy=_NumpyWith(meshgrid=meshgrid))


class _Entries(NamedTuple):
    """What a snapshot hands to its ``savefun``, where text and None have become NumPy arrays."""

    entries: dict[str, Any]

    def serialize(self, serializer: Any) -> None:
        for key, value in self.entries.items():
            array = np.asarray(value)
            is_wrapped = array.ndim == 0 and array.dtype.kind in "UO"
            serializer(key.lstrip("/"), array.item() if is_wrapped else array)


def _carry_hdf5_text(module: Any) -> None:
    """Let strings, such as a LogReport's state, survive a trip through an HDF5 file."""
    save = module.HDF5Serializer.__call__
    load = module.HDF5Deserializer.__call__
    save_file = module.save_hdf5

    @functools.wraps(save)
    def save_text(self: Any, key: str, value: object) -> object:
        if not isinstance(value, str):
            return save(self, key, value)
        # Chainer would make it a NumPy unicode array, which h5py refuses.
        self.group.create_dataset(key, data=str(value))
        return value

    @functools.wraps(load)
    def load_text(self: Any, key: str, value: object) -> object:
        if isinstance(value, str) and self.group is not None and key in self.group:
            stored = self.group[key][()]
            # h5py 3 reads text as bytes, which Chainer would turn into "b'abc'".
            if isinstance(stored, bytes):
                return type(value)(stored.decode())
        return load(self, key, value)

    @functools.wraps(save_file)
    def save_entries(filename: Any, obj: Any, compression: int = 4) -> None:
        save_file(filename, _Entries(obj) if isinstance(obj, dict) else obj, compression)

    module.save_hdf5 = save_entries
    if hasattr(package := sys.modules.get("chainer.serializers"), "save_hdf5"):
        vars(package)["save_hdf5"] = save_entries
    module.HDF5Serializer.__call__ = save_text
    module.HDF5Deserializer.__call__ = load_text


def _silence_cudnn_advice(module: ModuleType) -> None:
    # Chainer advises reinstalling CuPy with cuDNN, which CuPy 14 no longer wraps.
    if getattr(module, "_cupy_major", 0) >= 14:
        module.check_cuda_available._already_warned = True


def _differentiate_on_the_right_device(module: Any) -> None:
    """``chainer.grad`` finds a node's device from its retained inputs, and may find none."""
    backprop = module._backprop

    @functools.wraps(backprop)
    def on_device(outputs: Any, *args: Any) -> Any:
        with module.cuda.get_device_from_array(*[y.array for y in outputs]):
            return backprop(outputs, *args)

    if module.cuda.available:
        module._backprop = on_device


def _with_receivable(attribute: str, method: Callable[..., None]) -> Callable[..., None]:
    """Make each parameter's ``array`` or ``grad`` a buffer that MPI can write to, then call.

    ChainerMN receives into a contiguous copy of a strided array and drops the copy, so the ranks
    drift apart in silence. The gradients of ``F.concat`` are strided, and ``F.sum``'s read-only.
    """

    @functools.wraps(method)
    def call(self: Any, model: Any, *args: Any, **options: Any) -> None:
        for parameter in model.params():
            array = getattr(parameter, attribute)
            flags = getattr(array, "flags", None)
            if flags is not None and not (flags.c_contiguous and getattr(flags, "writeable", True)):
                setattr(parameter, attribute, array.copy())
        method(self, model, *args, **options)

    return call


def _broadcast_strided_weights(module: ModuleType) -> None:
    base = module.MpiCommunicatorBase
    base.bcast_data = _with_receivable("array", base.bcast_data)


def _average_strided_gradients(module: ModuleType) -> None:
    naive = module.NaiveCommunicator
    naive.multi_node_mean_grad = _with_receivable("grad", naive.multi_node_mean_grad)


REPAIRS = {
    "chainer._environment_check": Repair(_skip_environment_check, run_source=False),
    "chainer.backends.cuda": Repair(_silence_cudnn_advice),
    "chainer.distributions.categorical": Repair(_restore_meshgrid_list),
    "chainer.function_node": Repair(_differentiate_on_the_right_device),
    "chainer.functions.array.as_strided": Repair(_restore_sctypes, _lend_sctypes),
    "chainer.functions.array.resize_images": Repair(_restore_float_alias),
    "chainer.serializers.hdf5": Repair(_carry_hdf5_text),
    "chainer.testing.doctest_helper": Repair(while_loading=_lend_pkg_resources),
    "chainer.testing.helper": Repair(while_loading=_lend_pkg_resources),
    "chainermn.communicators.mpi_communicator_base": Repair(_broadcast_strided_weights),
    "chainermn.communicators.naive_communicator": Repair(_average_strided_gradients),
}
