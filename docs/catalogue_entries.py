"""Builds each family's entry in the reference, and warns of any gap in the reference.

The density and the example come from the family's docstring, the parameters from its declarations
and ``Args``, and the plot from ``catalogue_plots``.
"""

import importlib
import inspect
import itertools
import os
import re
from pathlib import Path

from catalogue_plots import PLOTS, save_plot
from catalogue_tables import FAMILIES
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import chainprob
import chainprob.distributions as D
from chainprob.constraints import Constraint

logger = logging.getLogger(__name__)

PUBLIC_MODULES = """
constraints contraction distributions estimators functions infer links optimize testing transforms
"""

# For the families whose docstrings give the density in words.
DENSITIES = {
    D.Delta: r"P(x) = \begin{cases} 1 & x = \text{value} \\ 0 & \text{elsewhere} \end{cases}",
    D.Independent: r"p(x) = \prod_i p_i(x_i)",
}


def arguments(cls: type) -> list[str]:
    return [name for name in inspect.signature(cls).parameters if name != "validate_args"]


def extra_members(cls: type) -> list[str]:
    """What the family offers beyond its arguments and the methods of every distribution."""
    common = {*dir(chainprob.Distribution), *arguments(cls), "arg_constraints", "ordered"}
    names = [name for name in dir(cls) if not name.startswith("_") and name not in common]
    return [name for name in names if inspect.getdoc(getattr(cls, name))]


class Families(SphinxDirective):
    """A section for every public family."""

    def run(self) -> list:
        families = sorted(FAMILIES, key=lambda cls: cls.__name__.lower())
        lines = [".. hlist::", "   :columns: 3", ""]
        lines += [*(f"   - `{cls.__name__}`_" for cls in families), ""]
        for cls in families:
            name = cls.__name__
            lines += [name, "-" * len(name), "", f".. autoclass:: chainprob.distributions.{name}"]
            if members := extra_members(cls):
                lines.append(f"   :members: {', '.join(members)}")
            lines.append("")
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


class NamedConstraints(SphinxDirective):
    """The ready-made constraints, which autodoc passes over because they are instances."""

    def run(self) -> list:
        entries = [
            f".. data:: {name}\n\n   Holds {value}."
            for name in chainprob.constraints.__all__
            if isinstance(value := getattr(chainprob.constraints, name), Constraint)
        ]
        return self.parse_text_to_nodes("\n\n".join(entries))


def take_parameters(lines: list[str]) -> dict[str, str]:
    """Remove the ``:param`` fields from a docstring, and return their text by name."""
    described, kept, name = {}, [], None
    for line in lines:
        if field := re.match(r":param (\w+):(.*)", line):
            name = field[1]
            described[name] = field[2].strip()
        elif name and line.startswith(" "):
            described[name] += " " + line.strip()
        else:
            name = None
            kept.append(line)
    lines[:] = kept
    return described


def parameter_fields(cls: type, described: dict[str, str]) -> list[str]:
    fields = []
    for name in inspect.signature(cls).parameters:
        text, declared = described.get(name), getattr(cls, name, None)
        if isinstance(declared, D.parameter) and (text or declared.__doc__):
            text = f"{text or declared.__doc__} Holds {declared.constraint}."
        if text:
            fields.append(f":param {name}: {text}")
        elif name in arguments(cls):
            logger.warning("%s does not describe its parameter %s", cls.__name__, name)
    return fields


def plot(app, name: str) -> list[str]:
    if name not in PLOTS:
        logger.warning("%s has no plot: add a row to PLOTS in docs/catalogue_plots.py", name)
        return []
    if app.builder.name == "doctest":
        return []
    file = Path(app.doctreedir) / "plots" / f"{name}.svg"
    save_plot(name, file)
    address = Path(os.path.relpath(file, app.srcdir)).as_posix()
    return [f".. image:: /{address}", f"   :alt: A plot of {name}"]


def complete_family(app, what, name, cls, options, lines: list[str]) -> None:
    if what != "class" or cls not in FAMILIES:
        return
    if cls in DENSITIES and not any(line.startswith(".. math::") for line in lines):
        lines[2:2] = [f".. math:: {DENSITIES[cls]}", ""]
    for part, mark in ("density", ".. math::"), ("example", ">>>"):
        if not any(line.startswith(mark) for line in lines):
            logger.warning("%s has no %s in its docstring", cls.__name__, part)
    fields = parameter_fields(cls, take_parameters(lines))
    start = len(list(itertools.takewhile(lambda line: not line.startswith(">>>"), lines)))
    lines[start:start] = ["", *fields, ""]
    lines += ["", *plot(app, cls.__name__), ""]


def check_every_name_is_documented(app, env) -> None:
    documented = env.domains["py"].objects
    for path in "chainprob", *(f"chainprob.{name}" for name in PUBLIC_MODULES.split()):
        module = importlib.import_module(path)
        for name in getattr(module, "__all__", ()):
            if not inspect.ismodule(getattr(module, name)) and f"{path}.{name}" not in documented:
                logger.warning("%s.%s is public, but not in the reference", path, name)


def setup(app) -> None:
    app.setup_extension("sphinx.ext.autodoc")
    app.add_directive("families", Families)
    app.add_directive("named-constraints", NamedConstraints)
    # After Napoleon, which turns Args into fields.
    app.connect("autodoc-process-docstring", complete_family, priority=600)
    app.connect("env-check-consistency", check_every_name_is_documented)
