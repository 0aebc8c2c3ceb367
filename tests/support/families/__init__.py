"""One row for each family and parametrisation. Every conformance test runs on every row."""

import importlib
import pkgutil

FAMILIES = [
    row
    for module in pkgutil.iter_modules(__path__)
    for row in importlib.import_module(f"{__name__}.{module.name}").ROWS
]
