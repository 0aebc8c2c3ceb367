"""Loops written in a small subset of Python, translated to plain Python, machine code or CUDA.

Such a function takes an item's number ``s``, then contiguous arrays, into which it also writes,
then keyword-only sizes. It may use assignments, ``if``, ``for`` over ``range`` or ``grid``, ``sum``
over a generator, ``min`` of sizes, ``where``, ``rarely``, ``exp``, ``log``, ``sqrt`` and the
constants of its module. A loop for the CPU alone may also use ``abs``. Indices are never negative,
and a name belongs to the block that first assigns it, with the type that it gets there.
"""
