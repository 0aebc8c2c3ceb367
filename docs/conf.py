"""Sphinx configuration. The build reads nothing from the network."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "chainprob"
author = "The chainprob authors"
copyright = author

extensions = [
    "catalogue_tables",
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
]
exclude_patterns = ["_build"]

html_theme = "furo"
html_title = project

autodoc_member_order = "bysource"
autodoc_typehints = "description"

# Examples in docstrings may use these names without importing them.
doctest_global_setup = """
import chainer
import chainer.functions as F
import numpy as np

import chainprob
import chainprob.distributions as D
"""
