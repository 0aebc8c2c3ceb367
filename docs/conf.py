"""Sphinx configuration. Neither the build nor the pages read anything from the network."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "chainprob"
author = "The chainprob authors"
copyright = author

extensions = [
    "catalogue_entries",
    "catalogue_tables",
    "doctest_numbers",
    "mathml",
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.napoleon",
]
exclude_patterns = ["_build"]
default_role = "code"

html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
toc_object_entries_show_parents = "hide"

autodoc_member_order = "bysource"
autodoc_typehints = "none"

# Examples may use these names without importing them.
doctest_global_setup = """
import chainer
import chainer.functions as F
import numpy as np

import chainprob
import chainprob.distributions as D
"""


def relink_readme(app, path, parent, content):
    """The README's paths start from the folder above."""
    # Padded to the same width in a table's rows.
    text = re.sub(r"(?m)^``docs/(\w+)\.rst``  ", r":doc:`\1`" + " " * 8, content[0])
    text = re.sub(r"``docs/(\w+)\.rst``", r":doc:`\1`", text)
    content[0] = text.replace(":: docs/", ":: ")


def give_no_type(app, what, name, value, options, lines):
    """Napoleon would take whatever precedes a colon in an attribute's first line for its type."""
    if what in ("attribute", "data", "property") and lines:
        lines[:1] = lines[0].replace(": ", ":\n", 1).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", give_no_type, priority=400)
    app.connect("include-read", relink_readme)
