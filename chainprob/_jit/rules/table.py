"""The rule for each NumPy function, by name.

A rule takes the tape, NumPy's own result and the function's arguments, and returns a view.
"""

from collections.abc import Callable

from chainprob._jit.graph import View

Rule = Callable[..., View]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
