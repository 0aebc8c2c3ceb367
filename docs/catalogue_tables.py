"""Sphinx directives that tabulate the families and the KL pairs from the code."""

import inspect
from typing import Any

from docutils.statemachine import StringList
from sphinx.util.docutils import SphinxDirective

import chainprob
import chainprob.distributions as D
from chainprob._kl import TABLE
from chainprob.distributions._kl.infinite import _support_exceeds

METHODS = ("cdf", "icdf", "mean", "variance", "mode", "entropy", "enumerate_support")
FAMILIES = [
    cls
    for cls in map(vars(D).get, D.__all__)
    if inspect.isclass(cls)
    and issubclass(cls, chainprob.Distribution)
    and cls is not D.ElementwiseDistribution
]


def defines(cls: type, method: str) -> bool:
    return getattr(cls, method, None) is not getattr(chainprob.Distribution, method, None)


def score(cls: type) -> str:
    """How its CRPS is found."""
    return "formula" if defines(cls, "crps") else "numerical" if defines(cls, "icdf") else ""


def wraps_another(cls: type) -> bool:
    return not {"base", "components", "distribution"}.isdisjoint(inspect.signature(cls).parameters)


def has_rule(p: type, q: type) -> bool:
    return any((first, second) in TABLE for first in p.__mro__ for second in q.__mro__)


def example(cls: type) -> Any:
    """An instance of a scalar family, whose values do not matter; None for any other family."""
    if not issubclass(cls, D.ElementwiseDistribution):
        return None
    arguments = inspect.signature(cls).parameters
    chosen = {D.Normal: ["scale"], D.TanhNormal: ["scale"], D.Uniform: ["low", "high"]}
    chosen[D.Poisson] = ["lam"]
    names = [n for n, a in arguments.items() if a.default is a.empty or n in chosen.get(cls, ["p"])]
    return cls(**dict.fromkeys(names, 1), validate_args=False)


class Table(SphinxDirective):
    def rows(self) -> list[list[str]]:
        raise NotImplementedError

    def run(self) -> list[Any]:
        lines = [".. csv-table::", "   :header-rows: 1", "   :class: catalogue", ""]
        lines += ["   " + ",".join(f'"{cell}"' for cell in row) for row in self.rows()]
        holder = self.state.document.copy()
        self.state.nested_parse(StringList(lines), 0, holder)
        return holder.children


def link(cls: type) -> str:
    return f":class:`~chainprob.distributions.{cls.__name__}`"


class FamilyTable(Table):
    def rows(self) -> list[list[str]]:
        rows = [["Family", "rsample", *METHODS[:-1], "enumerate", "crps"]]
        for cls in FAMILIES:
            if not wraps_another(cls):
                offered = [cls.has_rsample is True, *(defines(cls, m) for m in METHODS)]
                rows.append([link(cls), *("yes" if has else "" for has in offered), score(cls)])
        return rows


class KLTable(Table):
    def rows(self) -> list[list[str]]:
        examples = {cls: example(cls) for cls in FAMILIES if not wraps_another(cls)}
        rows = [["From", "In closed form to", "Infinite to"]]
        for p in examples:
            closed = [q for q in examples if has_rule(p, q)]
            others = [q for q in examples if q not in closed]
            infinite = [q for q in others if _support_exceeds(examples[p], examples[q])]
            if closed or infinite:
                names = (", ".join(q.__name__ for q in group) for group in (closed, infinite))
                rows.append([link(p), *names])
        return rows


def setup(app: Any) -> None:
    app.add_directive("family-table", FamilyTable)
    app.add_directive("kl-table", KLTable)
