"""Takes nested tuples, lists, dicts and Links apart, and rebuilds them around new leaves."""

from __future__ import annotations

import contextlib
import copy
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import chainer
import numpy

from chainprob._chainer_internals import persistent_names

Array = Any  # NumPy's or CuPy's; CuPy is optional, so its type cannot be named.


class _Container(NamedTuple):
    path: str
    # A dict's emptied copy, a sequence's type, or the Link itself.
    template: Any
    # Dicts and Links keep their keys in sorted order; an int stands for the leaf of that number.
    children: dict[Any, _Container | int]


class Structure:
    """Where the leaves of a nested value sit. `split` makes one."""

    #: The public function that errors are reported under.
    caller = "flatten"

    def __init__(self, root: _Container | int, paths: list[str], owners: dict[int, list[Any]]):
        self._root = root
        self.paths = paths
        #: For each leaf that belongs to a Link, the Parameters that hold it: several if tied.
        self.owners = owners

    def arrays(self, leaves: Sequence[Any]) -> list[Array]:
        """Returns the numbers in each of `leaves`, or raises an error that names the bad one."""
        pairs = zip(leaves, self.paths, strict=True)
        return [as_array(leaf, f"{self.caller}: {path}") for leaf, path in pairs]

    def rebuild(
        self, leaves: Sequence[Any], links: Literal["copy", "same", "dict"] = "copy"
    ) -> Any:
        """Returns the value with `leaves` in place of its own.

        A Link becomes a copy that holds the new leaves, stays the same object, or becomes a dict
        keyed by parameter name.
        """
        memo: dict[int, Any] = {}
        if links == "copy":
            for i, params in self.owners.items():
                leaf = leaves[i]
                if not isinstance(leaf, chainer.Variable):
                    leaf = chainer.Parameter(leaf, name=params[0].name)
                memo.update((id(param), leaf) for param in params)
        return _build(self._root, leaves, links, memo)

    def outline(self) -> Iterator[tuple[str, str]]:
        """Yields the path and a description of every container and leaf, parents first."""
        for node in self._nodes():
            if isinstance(node, int):
                yield self.paths[node], "a leaf"
            elif isinstance(node.template, type):
                yield node.path, f"a {node.template.__name__} of length {len(node.children)}"
            else:
                yield node.path, f"a mapping with keys {list(node.children)}"

    def leaf_order(self) -> list[int]:
        """Returns the number of the leaf at each place. A tied parameter fills several places."""
        return [node for node in self._nodes() if isinstance(node, int)]

    def links(self) -> Iterator[chainer.Link]:
        """Yields every Link in the value, child Links included."""
        for node in self._nodes():
            if not isinstance(node, int) and isinstance(node.template, chainer.Link):
                yield from node.template.links()

    def _nodes(self) -> Iterator[_Container | int]:
        stack = [self._root]
        while stack:
            node = stack.pop()
            yield node
            if not isinstance(node, int):
                stack.extend(reversed(node.children.values()))


# Neither walk is a nested function. One that calls itself is a reference cycle, and would keep the
# leaves and their graphs alive until the garbage collector next ran.
def _build(node: _Container | int, leaves: Sequence[Any], links: str, memo: dict[int, Any]) -> Any:
    if isinstance(node, int):
        return leaves[node]
    template = node.template
    is_link = isinstance(template, chainer.Link)
    if is_link and links != "dict":
        return template if links == "same" else _copy_link(template, memo)
    items = {key: _build(child, leaves, links, memo) for key, child in node.children.items()}
    if is_link:
        return items
    if isinstance(template, dict):
        result = copy.copy(template)
        for key, item in items.items():
            result[key] = item
        return result
    if hasattr(template, "_fields"):
        return template._make(items.values())
    return template(items.values())


class _Splitter:
    """Gathers the leaves of one value."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.owners: dict[int, list[Any]] = {}
        self._leaf_of_array: dict[int, int] = {}
        self._ancestors: dict[int, str] = {}

    def visit(self, node: Any, path: str) -> _Container | int:
        if isinstance(node, chainer.Link):
            params = sorted(node.namedparams(), key=lambda item: item[0])
            return _Container(
                path, node, {k: self._add_parameter(p, f"{path}[{k!r}]") for k, p in params}
            )
        if not isinstance(node, tuple | list | dict):
            return self._add_leaf(node, path)
        if id(node) in self._ancestors:
            raise ValueError(
                f"{self.caller}: {self._ancestors[id(node)]} contains itself, at {path}"
            )
        self._ancestors[id(node)] = path
        template: Any = type(node)
        if isinstance(node, dict):
            keys = self._sorted_keys(node, path)
            children = {k: self.visit(node[k], f"{path}[{k!r}]") for k in keys}
            # A copy keeps the subclass, the key order and a defaultdict's factory.
            template = copy.copy(node)
            for key in children:
                template[key] = None
        else:
            fields = getattr(node, "_fields", None)
            children = {
                i: self.visit(item, f"{path}.{fields[i]}" if fields else f"{path}[{i}]")
                for i, item in enumerate(node)
            }
        del self._ancestors[id(node)]
        return _Container(path, template, children)

    def _add_leaf(self, leaf: Any, path: str) -> int:
        self.leaves.append(leaf)
        self.paths.append(path)
        return len(self.leaves) - 1

    def _add_parameter(self, param: chainer.Variable, path: str) -> int:
        # Parameters over one array are tied: an optimizer cannot move one without the other.
        key = id(as_array(param, f"{self.caller}: {path}"))
        if key not in self._leaf_of_array:
            self._leaf_of_array[key] = self._add_leaf(param, path)
        tied = self.owners.setdefault(self._leaf_of_array[key], [])
        if not any(param is other for other in tied):
            tied.append(param)
        return self._leaf_of_array[key]

    def _sorted_keys(self, mapping: dict[Any, Any], path: str) -> list[Any]:
        with contextlib.suppress(TypeError):
            return sorted(mapping)
        try:
            return sorted(mapping, key=lambda key: (type(key).__name__, key))
        except TypeError as error:
            raise TypeError(
                f"{self.caller}: the keys of {path} cannot be sorted: {error}"
            ) from None


def split(value: Any, name: str, caller: str = Structure.caller) -> tuple[list[Any], Structure]:
    """Returns the leaves of `value`, whatever their types, and paths that start with `name`."""
    splitter = _Splitter(caller)
    structure = Structure(splitter.visit(value, name), splitter.paths, splitter.owners)
    structure.caller = caller
    return splitter.leaves, structure


def _copy_link(link: chainer.Link, memo: dict[int, Any]) -> chainer.Link:
    # Unlike Link.copy, a deep copy also redirects references that the Link never registered,
    # such as a list of its layers. Copying by __dict__ lets a Sequential hold lambdas.
    originals = {id(part): part for part in link.links() if id(part) not in memo}
    for key, part in originals.items():
        memo[key] = object.__new__(type(part))
        memo[id(part.device)] = part.device
    for key, part in originals.items():
        vars(memo[key]).update(copy.deepcopy(vars(part), memo))
    return memo[id(link)]


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array or a Variable, and so has a device of its own."""
    return isinstance(leaf, (chainer.Variable, *chainer.get_array_types()))


def as_array(leaf: Any, what: str) -> Array:
    """Returns the real numbers in `leaf`, which `what` names in errors, without a copy."""
    array = leaf
    if isinstance(leaf, chainer.Variable):
        array = leaf.array
        if array is None:
            raise ValueError(f"{what} is not initialized; run its Link forward once first")
    if isinstance(array, numpy.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array; fill in or drop the masked elements first")
    if isinstance(array, numpy.ndarray | numpy.generic):
        array = numpy.asarray(array)
    elif isinstance(array, numbers.Real):
        return numpy.asarray(float(array))
    elif not is_array(array):
        raise TypeError(
            f"{what} has type {type(leaf).__name__}; expected an array, a Variable, a real "
            "number, a Link, or a tuple, list or dict of those"
        )
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} has dtype {array.dtype}; only real numbers are supported")
    return array


def to_host(array: Array) -> numpy.ndarray:
    """Returns `array` as a NumPy array, by an explicit transfer if it is on a GPU."""
    return numpy.asarray(chainer.backend.CpuDevice().send(array))


@contextlib.contextmanager
def substitute(
    structure: Structure, leaves: Sequence[Any], widen: bool = False
) -> Iterator[tuple[Any, list[list[Any]]]]:
    """Yields the value rebuilt around `leaves`, and for each leaf the objects that hold it.

    Links are lent the new arrays rather than copied, so a function that closes over one sees them
    too. They also get copies of their persistent arrays (in float64 if `widen`), which forward
    passes update in place. All of it is undone on exit.
    """
    with contextlib.ExitStack() as undo:
        for link in structure.links():
            for name in persistent_names(link):
                held = getattr(link, name)
                undo.callback(setattr, link, name, held)
                if isinstance(held, chainer.get_array_types()):
                    dtype = numpy.float64 if widen and held.dtype.kind == "f" else held.dtype
                    with chainer.using_device(link.device):
                        setattr(link, name, held.astype(dtype))
        # Tied Parameters may share one slot, so note every array before replacing any.
        for params in structure.owners.values():
            for param in params:
                undo.callback(setattr, param, "array", param.array)
        for i, params in structure.owners.items():
            for param in params:
                param.array = chainer.as_array(leaves[i])
        holders = [structure.owners.get(i, [leaf]) for i, leaf in enumerate(leaves)]
        yield structure.rebuild(leaves, links="same"), holders


def gradients(
    outputs: Sequence[chainer.Variable],
    upstream: Sequence[chainer.Variable] | None,
    holders: Sequence[Sequence[chainer.Variable]],
    differentiable: bool = False,
) -> list[chainer.Variable | None]:
    """Backpropagates to the holders that `substitute` gave, leaving every `.grad` alone."""
    if not outputs or not holders:
        return [None] * len(holders)
    with chainer.force_backprop_mode():
        # chainer.grad keeps only one upstream gradient of a Variable that is listed twice.
        distinct = [chainer.functions.identity(y) for y in outputs]
        inputs = [x for group in holders for x in group]
        found = iter(
            chainer.grad(distinct, inputs, upstream, enable_double_backprop=differentiable)
        )
        groups = [[g for _ in group if (g := next(found)) is not None] for group in holders]
        return [sum(group[1:], group[0]) if group else None for group in groups]
