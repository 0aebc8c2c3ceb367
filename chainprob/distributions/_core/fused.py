"""Scalar families whose methods are formulas, each traced into one kernel."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import chainer
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index
from chainprob.distributions._core import digits, edges
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.functions import may_hold_nan, node_for, rounded, without_slope_at_zero
from chainprob.kernels import FLOAT64, INPUT, Expr, Formula, number, ops, placeholders, schedule

Traced: TypeAlias = Any
"""Stands for the distribution inside a fused method: its parameters are traced values."""

Family: TypeAlias = "tuple[type[ElementwiseDistribution], tuple[str, ...]]"
"""A class, and the names of the parameters that the user gave."""


def _family_of(d: Any) -> Any:
    return type(d), tuple(d._parameters.given)


class _Symbols:
    """The ``self`` of a fused method."""

    def __init__(self, family: Family, values: Sequence[Expr]) -> None:
        self._family, self._values = family, values
        self.given = family[1]
        vars(self).update(zip(self.given, values, strict=True))

    def _rebound(self, values: Sequence[Expr]) -> _Symbols:
        """The same family on other values, such as those that a loop passes to its step."""
        return _Symbols(self._family, values)

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(self._family[0], name)
        if isinstance(member, parameter) and member.otherwise is not None:
            return member.otherwise(self)
        if isinstance(member, _Traceable):
            call = functools.partial(member.traced(self._family).formula, *self._values)
            return call if isinstance(member, fused) else call()
        if isinstance(member, property | types.FunctionType | staticmethod):
            return member.__get__(self, _Symbols)
        return member


def symbols_of(d: ElementwiseDistribution) -> Traced:
    """``d`` with placeholders for its parameters."""
    family = _family_of(d)
    return _Symbols(family, placeholders(len(family[1])))


def _guards(family: Family, prefix: str = "") -> dict[str, constraints.Constraint]:
    return {prefix + name: family[0].arg_constraints[name] for name in family[1]}


def _relations(family: Family, prefix: str = "") -> list[Callable[..., Expr]]:
    """The checks that the given parameters are in order."""
    return [
        lambda named, low=low, high=high, holds=holds: holds(
            named[prefix + low], named[prefix + high]
        )
        for low, high, holds, _ in _orders(family)
    ]


def _orders(family: Family) -> list[tuple[str, str, Callable[..., Any], str]]:
    """Each ordered pair of given parameters, with its comparison as a function and in words."""
    orders = [(*family[0].ordered, operator.lt, "below")] if family[0].ordered else []
    orders += [(*pair, operator.le, "at most") for pair in family[0]._at_most]
    return [order for order in orders if set(order[:2]) <= set(family[1])]


def _zero_scales(family: Family, prefix: str = "") -> dict[str, constraints.Constraint]:
    """The guard that stands in for a scale's own where that scale is 0, if there is one."""
    zeros = family[0]._zero_scales.items()
    return {prefix + k: constraints.Interval(v, v) for k, v in zeros if k in family[1]}


def _or_limit(
    strict: Formula,
    usual: Callable[..., Any],
    limit: Callable[..., Any],
    zeros: Mapping[str, constraints.Constraint],
) -> Formula:
    """``strict``, which is ``usual`` behind guards, but ``limit`` where just one scale is 0.

    Valid parameters pay nothing for this: it takes the place of the NaN.
    """
    if not zeros:
        return strict
    make = functools.partial(Formula, name=strict.name, arguments=strict.arguments)

    def body(*args: Expr) -> Expr:
        named = dict(zip(strict.arguments, args, strict=True))
        checks = [domain.holds(named[name]) for name, domain in strict.domain.items()]
        checks += [holds(named) for holds in strict.relations]
        first, *others = [
            (zero.holds(named[name]), limits[name](*args)) for name, zero in zeros.items()
        ]
        careful = first[1]  # its own guards make it NaN elsewhere
        for is_zero, value in others:
            careful = ops.where(is_zero, value, careful)
        return ops.rarely(~functools.reduce(Expr.__and__, checks), careful, usual(*args))

    limits = {
        name: make(limit, domain=strict.domain | {name: zero}, relations=strict.relations)
        for name, zero in zeros.items()
    }
    return make(body)


def _in_order(slopes: Mapping[str, Any], family: Family, extra: Sequence[str] = ()) -> list[Any]:
    for name in slopes.keys() - family[0].arg_constraints.keys() - set(extra):
        raise TypeError(f"{family[0].__name__} has no parameter or argument {name!r}")
    return [slopes.get(name) for name in (*family[1], *extra)]


class _Trace(NamedTuple):
    formula: Formula
    without_gradient: tuple[str, ...]
    is_count_tail: bool = False
    """``icdf`` undoes the cdf of a count only if both read the same digits of plain numbers."""


class _Traceable:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self.__doc__ = function.__doc__
        self.arguments = tuple(inspect.signature(function).parameters)[1:]
        self._partials: Callable[..., Any] | None = None
        self._traces: dict[Any, _Trace] = {}

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.__doc__ = self.__doc__ or getattr(Parametric, name, self).__doc__

    def partials(self, function: Callable[..., Any]) -> None:
        """Decorate a function of the same arguments that returns derivatives in a dict, by name.

        Any that it leaves out are found by differentiating the method.
        """
        self._partials = function

    @property
    def _rules(self) -> tuple[edges.Rule | None, Callable[..., Any] | None]:
        """What it gives outside the support, and at a scale of 0."""
        return edges.RULES.get(self.name), edges.AT_ZERO_SCALE.get(self.name)

    def traced(self, family: Family) -> _Trace:
        if family not in self._traces:
            self._traces[family] = self._trace(family)
        return self._traces[family]

    def _trace(self, family: Family) -> _Trace:
        count = len(family[1])
        make = functools.partial(
            Formula, name=f"{family[0].__name__}_{self.name}", arguments=family[1] + self.arguments
        )

        def bind(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: function(_Symbols(family, args[:count]), *args[count:])

        inner = make(bind(self.function))
        if self._partials is not None:
            slopes = bind(self._partials)
            inner.partials(lambda *args: _in_order(slopes(*args), family, self.arguments))
        (rule, at_zero), guards = self._rules, _guards(family)
        if not self.name.startswith("_"):
            guards |= dict.fromkeys(self.arguments, constraints.extended_real)
        guarded = functools.partial(make, domain=guards, relations=_relations(family))
        counts = tuple(name for name in family[1] if guards[name].discrete)

        def limit(*args: Expr) -> Expr:
            d = _Symbols(family, args[:count])
            vars(d)["_inside"] = lambda x: x  # a draw has to stay where the mass is
            usual = d._at_zero_scale(self.name, self.function(d, *args[count:]), *args[count:])
            return at_zero(usual, d._limit_point, *args[count:]) if at_zero else usual

        def finished(usual: Callable[..., Any]) -> Formula:
            known = at_zero is not None or not self.arguments
            return _or_limit(guarded(usual), usual, limit, _zero_scales(family) if known else {})

        if rule is None:
            return _Trace(finished(inner), counts)

        def with_edges(d: _Symbols, x: Expr) -> Expr:
            return rule(functools.partial(inner, *d._values), d, x)

        discrete = _Symbols(family, placeholders(count)).domain.discrete
        counts += self.arguments * (discrete and self.name not in ("icdf", "crps"))
        return _Trace(finished(bind(with_edges)), counts, discrete and self.name != "log_prob")

    def evaluate(
        self, d: Any, args: Sequence[Any], summed_axes: int = 0, wide: bool = False
    ) -> Variable:
        """With ``wide``, the result is float64 and nothing has been rounded on the way."""
        held, trace = d._parameters, self.traced(_family_of(d))
        exact = wide or (trace.is_count_tail and not held.has_own_dtype)
        variables = held.unrounded(d.arg_constraints) if exact else held.variables()
        node = node_for(trace.formula)
        node.without_gradient = trace.without_gradient
        operands = [*variables.values(), *args]
        return node.over(operands, d._batch_shape, summed_axes, FLOAT64 if wide else held.dtype)


class fused(_Traceable):
    """Decorate a method of an :class:`ElementwiseDistribution` that is written as a formula.

    ``self`` then offers the parameters as traced values, ``self.given`` with the names of those
    that the user gave, and the other fused methods. Bad parameters and NaN data give NaN, and
    ``log_prob``, the cdf, its tails and ``icdf`` get their values outside ``domain`` added.
    """

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, d: Any, *args: ArrayLike, **named: ArrayLike) -> Variable:
        if named or len(args) != len(self.arguments):
            args = inspect.signature(self.function).bind(d, *args, **named).args[1:]
        if self.name in digits.METHODS:
            return self.at(d, args[0])
        data = []
        for arg in args:
            d, x = d._read_data(arg, self.name)
            data.append(x)
        return self.evaluate(d, data)

    def at(self, d: Any, given: ArrayLike, summed_axes: int = 0) -> Variable:
        """The value at a user's data, rounded only at the end."""
        d, x = d._read_data(given, self.name)
        if not digits.would_lose_digits(d, self.name, given):
            return self.evaluate(d, [x], summed_axes)
        wide = self.evaluate(d, [x], summed_axes, wide=True)
        return digits.finish(
            d, self.name, wide, x, lambda y: self.evaluate(d, [y], summed_axes), summed_axes
        )


class fused_property(_Traceable):
    """The same as :class:`fused`, for a property."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not instance._is_plain or self.name.startswith("_"):
            return self.evaluate(instance, ())
        return rounded(self.evaluate(instance, (), wide=True), instance._dtype)

    def __set__(self, instance: Any, value: Any) -> None:
        raise AttributeError(f"{type(instance).__name__}.{self.name} is read-only")


class fused_kl:
    """Decorate ``rule(p, q)``, a formula in the parameters of two elementwise distributions."""

    def __init__(self, function: Callable[[Traced, Traced], Any]) -> None:
        self.function = function
        self.__doc__ = function.__doc__
        self._partials: Callable[..., Any] | None = None
        self._traces: dict[Any, _Trace] = {}

    def partials(self, function: Callable[..., Any]) -> None:
        """Decorate a function that returns two dicts of derivatives, for ``p`` and for ``q``."""
        self._partials = function

    def _trace(self, p: Family, q: Family) -> _Trace:
        def split(args: Sequence[Expr]) -> tuple[_Symbols, _Symbols]:
            return _Symbols(p, args[: len(p[1])]), _Symbols(q, args[len(p[1]) :])

        def body(*args: Expr) -> Expr:
            value = number(self.function(*split(args)))
            # Without hand-written partials, this gives an infinite divergence a gradient of 0.
            return value if self._partials else ops.rarely(value == math.inf, math.inf, value)

        def slopes(*args: Expr) -> list[Any]:
            by_p, by_q = self._partials(*split(args)) if self._partials else ({}, {})
            return _in_order(by_p, p) + _in_order(by_q, q)

        guards = _guards(p, "p.") | _guards(q, "q.")
        make = functools.partial(
            Formula, name=f"{p[0].__name__}{q[0].__name__}KL", arguments=list(guards)
        )
        usual = make(body)
        usual.partials(slopes)
        strict = make(usual, domain=guards, relations=_relations(p, "p.") + _relations(q, "q."))
        zeros = _zero_scales(p, "p.") | _zero_scales(q, "q.")
        counts = tuple(name for name in guards if guards[name].discrete)
        return _Trace(_or_limit(strict, usual, lambda *args: math.inf, zeros), counts)

    def __call__(self, p: Any, q: Any) -> Variable:
        first, second = p._parameters.variables(), q._parameters.variables()
        key = _family_of(p), _family_of(q)
        if key not in self._traces:
            self._traces[key] = self._trace(*key)
        trace = self._traces[key]
        node = node_for(trace.formula)
        node.without_gradient = trace.without_gradient
        operands = [*first.values(), *second.values()]
        return node.over(operands, kl_shape(p, q), dtype=p._parameters.dtype)


def kl_shape(p: Parametric, q: Parametric) -> tuple[int, ...]:
    """Check that two distributions can be compared, and return their broadcast batch shape."""
    mine, theirs = p._parameters, q._parameters
    if mine.dtype != theirs.dtype or mine.device != theirs.device:
        named = {f"p.{name}": value for name, value in mine.variables().items()}
        named |= {f"q.{name}": value for name, value in theirs.variables().items()}
        _arrays.common_device("kl_divergence", named)
        _arrays.common_dtype("kl_divergence", named)
    return _arrays.broadcast_shape("kl_divergence", {"p": p.batch_shape, "q": q.batch_shape})


@functools.cache
def _conversion(family: Family, wanted: parameter) -> Formula:
    """A derived parameter as a formula in only the parameters it uses, so it stays unexpanded."""
    value = number(getattr(_Symbols(family, placeholders(len(family[1]))), wanted.name))
    used = sorted(x.payload for x in schedule([value]) if x.op is INPUT)
    reduced = family[0], tuple(family[1][index] for index in used)

    def convert(*args: Expr) -> Expr:
        return getattr(_Symbols(reduced, args), wanted.name)

    strict = Formula(
        convert,
        name=f"{family[0].__name__}_{wanted.name}",
        arguments=reduced[1],
        domain=_guards(reduced),
        relations=_relations(reduced),
    )
    return _or_limit(strict, convert, convert, _zero_scales(reduced))


@functools.cache
def _may_have_poles(family: Family) -> bool:
    """A density can be infinite only at an end of its support."""
    domain = _Symbols(family, placeholders(len(family[1]))).domain
    return not domain.discrete and domain is not constraints.real


class ElementwiseDistribution(Parametric):
    """A family of scalars, defined by :class:`parameter` attributes and :class:`fused` methods.

    Args:
        parameters: The values that the user gave, by name.
        validate_args: Whether to check them. The default is
            ``chainer.config.chainprob_validate_args``.
    """

    ordered: ClassVar[tuple[str, str] | None] = None
    """Two parameters of which the first must be below the second."""

    _at_most: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of parameters of which the first may equal the second, but not exceed it."""

    _zero_scales: ClassVar[dict[str, float]] = {}
    """The parameters that can give the scale, each with its value at a scale of 0."""

    @property
    def _limit_point(self: Traced) -> Any:
        """Where all the mass gathers as the scale goes to 0."""
        return self.loc if "loc" in self.given else 0

    def _at_zero_scale(self: Traced, method: str, value: Expr, *args: Expr) -> Any:
        """The limit of a moment or a quantile, given what its formula makes of a scale of 0."""
        return value

    def _validate(self) -> None:
        super()._validate()
        if not (self.ordered or self._at_most):
            return
        for first, second, holds, words in _orders(_family_of(self)):
            low, high = getattr(self, first).array, getattr(self, second).array
            with chainer.backends.cuda.get_device_from_array(low):
                index = first_index(~holds(low, high))
            if index is not None:
                raise ValueError(
                    f"{type(self).__name__}: {first} must be {words} {second}, but is not"
                    + at_index(index)
                )

    def _derive(self, wanted: parameter) -> Variable:
        if wanted.otherwise is None:
            return super()._derive(wanted)
        variables = self._parameters.variables()
        formula = _conversion(_family_of(self), wanted)
        return node_for(formula).over([variables[name] for name in formula.arguments])

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        method = type(self).log_prob
        if not isinstance(method, fused):
            return super()._summed_log_prob(x, ndim)
        total = method.at(self, x, ndim)
        if _may_have_poles(_family_of(self)) and may_hold_nan(total):  # two infinities may have met
            return super()._summed_log_prob(x, ndim)
        return without_slope_at_zero(total)
