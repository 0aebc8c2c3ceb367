"""The table of KL divergences, which chainprob shares with Chainer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import chainer
from chainer import Variable

from chainprob._arrays import type_name
from chainprob._chainer_internals import share_kl_table
from chainprob.functions import elementwise, rounded
from chainprob.kernels import FLOAT64, formula

Rule = Callable[[Any, Any], Variable]
R = TypeVar("R", bound=Rule)
Pair = tuple[type, type]


class MissingKLError(NotImplementedError, KeyError):
    """No rule covers a pair. Chainer raises KeyError for that, and PyTorch the other base."""

    __str__ = NotImplementedError.__str__  # KeyError would put the message in quotes


class _Table(dict[Pair, Rule]):
    """Falls back on the most specific registered bases; at a tie, the first argument decides."""

    last_resort: Rule | None = None
    """Tried on a pair with no rule. It raises if it has no answer either."""

    def __missing__(self, pair: Pair) -> Rule:
        p, q = pair
        for p_base in p.__mro__:
            for q_base in q.__mro__:
                if (p_base, q_base) in self:
                    return self[p_base, q_base]
        if self.last_resort is None:
            raise missing_kl(p, q)
        return self.last_resort


def missing_kl(p: type, q: type, advice: str = "") -> MissingKLError:
    advice = advice or "add one with chainprob.register_kl, or estimate it from samples"
    return MissingKLError(
        f"no KL divergence is registered from {type_name(p)} to {type_name(q)}: {advice}"
    )


def advice_on_events(p: Any, q: Any) -> str:
    """What to do if the event shapes differ, which no rule could mend."""
    try:
        events = {"p": tuple(p.event_shape), "q": tuple(q.event_shape)}
    except (NotImplementedError, ValueError):  # it has no fixed event
        return ""
    if events["p"] == events["q"]:
        return ""
    found = f"p has event shape {events['p']} but q has {events['q']}"
    name, other = sorted(events, key=lambda key: len(events[key]))
    ndim = len(events[other]) - len(events[name])
    if not ndim or events[other][ndim:] != events[name]:
        return found
    joined, batch = events[other][:ndim], tuple((p if name == "p" else q).batch_shape)
    part = name if batch[-ndim:] == joined else f"{name}.expand({batch[:-ndim] + joined})"
    return f"{found}; in place of {name}, pass Independent({part}, {ndim})"


TABLE = _Table()
share_kl_table(TABLE)


def _would_lose_digits(p: Any, q: Any) -> bool:
    """Whether the two are of plain numbers, so that only their divergence is to be rounded."""
    if not (hasattr(p, "_in_float64") and hasattr(q, "_in_float64")):
        return False  # the rule asks for the divergence of their parts
    plain = p._needs_float64 or q._needs_float64 or (p._is_plain and q._is_plain)
    return plain and p._dtype == q._dtype != FLOAT64


def register_kl(p_class: type, q_class: type) -> Callable[[R], R]:
    """Decorate ``rule(p, q)`` as the KL divergence between two classes and their subclasses."""
    for cls in (p_class, q_class):
        if not (isinstance(cls, type) and issubclass(cls, chainer.Distribution)):
            raise TypeError(f"register_kl takes Distribution classes, not {cls!r}")

    def register(rule: R) -> R:
        is_ours = getattr(rule, "__module__", "").startswith("chainprob.")

        @functools.wraps(rule, updated=())
        def aligned(p: Any, q: Any) -> Variable:
            if hasattr(p, "_matched_to") and hasattr(q, "_matched_to"):
                p, q = p._matched_to(q), q._matched_to(p)
            if is_ours and _would_lose_digits(p, q):
                wide = p._widened(), q._widened()
                if wide[0] is not p and wide[1] is not q:
                    return rounded(rule(*wide), p._dtype)
            return rule(p, q)

        TABLE[p_class, q_class] = aligned
        return rule

    return register


def kl_divergence(dist1: chainer.Distribution, dist2: chainer.Distribution) -> Variable:
    """The Kullback-Leibler divergence from ``dist1`` to ``dist2``, over their broadcast batch."""
    for dist in (dist1, dist2):
        if not isinstance(dist, chainer.Distribution):
            raise TypeError(f"kl_divergence takes distributions, not {type_name(type(dist))}")
    return TABLE[type(dist1), type(dist2)](dist1, dist2)


@formula
def _cross_entropy(kl: Any, entropy: Any) -> Any:
    return kl + entropy


def cross_entropy(dist1: chainer.Distribution, dist2: chainer.Distribution) -> Variable:
    """The entropy of ``dist1`` plus its KL divergence to ``dist2``."""
    kl = kl_divergence(dist1, dist2)
    if hasattr(dist1, "_matched_to") and hasattr(dist2, "_matched_to"):
        dist1 = dist1._matched_to(dist2)
    return elementwise(_cross_entropy)(kl, dist1.entropy)
