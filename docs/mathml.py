"""A Sphinx math renderer that writes MathML, so that the pages need no script and no network."""

import re

from docutils import nodes
from docutils.utils.math import MathError, latex2mathml
from sphinx.util import logging

logger = logging.getLogger(__name__)


def write(translator, node) -> None:
    block = isinstance(node, nodes.math_block)
    # A blank line separates two equations.
    for equation in node.astext().split("\n\n"):
        # Docutils knows each kind of dots, but not the command that chooses among them.
        source = " ".join(equation.split()).replace(r"\dots", r"\ldots")
        try:
            markup = latex2mathml.tex2mathml(source, as_block=block)
        except MathError as error:
            logger.warning("cannot render %r: %s", equation, error, location=node)
            continue
        # As TeX does: space around a function's name, and upright Greek capitals.
        markup = re.sub(r"<mi>(?=[a-z]{2,}</mi>)", '<mi class="function">', markup)
        markup = re.sub(r"<mi[^>]*>(?=[\u0391-\u03a9]</mi>)", '<mi mathvariant="normal">', markup)
        translator.body.append(f'<div class="math">{markup}</div>' if block else markup)
    raise nodes.SkipNode


def setup(app) -> None:
    app.add_html_math_renderer("mathml", (write, None), (write, None))
