"""The public names, each with its arguments, as text that can be stored and compared."""

import importlib
import inspect
import pkgutil

import chainer

import chainprob
import chainprob.distributions

_PACKAGES = """
constraints contraction distributions estimators functions kernels kernels.ops links optimize
testing transforms
""".split()


def public_objects():
    """Yield each public name, such as ``chainprob.distributions.Normal``, with its object."""
    exported = ["chainprob", "chainprob_compat", *(f"chainprob.{name}" for name in _PACKAGES)]
    for path in exported:
        module = importlib.import_module(path)
        for name in module.__all__:
            yield f"{path}.{name}", getattr(module, name)
    # As in Chainer, a family can also be imported from the module that is named after it.
    for found in pkgutil.iter_modules(chainprob.distributions.__path__):
        module = importlib.import_module(f"chainprob.distributions.{found.name}")
        for name in chainprob.distributions.__all__:
            value = getattr(chainprob.distributions, name)
            if not found.name.startswith("_") and value.__module__ == module.__name__:
                yield f"{module.__name__}.{name}", None


def arguments_of(value):
    """``[name, kind, default]`` for each argument, or None for what is not called."""
    if isinstance(value, chainprob.kernels.Formula):
        return [[name, "POSITIONAL_ONLY", None] for name in value.arguments]
    if isinstance(value, chainprob.distributions.fused):
        value = value.function
    if not (inspect.isroutine(value) or inspect.isclass(value)) or not callable(value):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def members_of(cls):
    """The public attributes of a class, less those that it takes unchanged from Chainer."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("chainprob")]
    special = ("__add__", "__call__", "__enter__", "__getitem__")
    names = {n for base in ours for n in vars(base) if not n.startswith("_") or n in special}
    if issubclass(cls, chainer.FunctionNode):  # the rest is how the library's nodes are built
        names &= {"over", *dir(chainer.FunctionNode)}
    return sorted(names)


def surface():
    found = {}
    for path, value in public_objects():
        found[path] = arguments_of(value)
        if inspect.isclass(value):
            found |= {f"{path}.{n}": arguments_of(getattr(value, n)) for n in members_of(value)}
    return found
