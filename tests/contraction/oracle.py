"""Brute force: unroll the plates, and list every joint assignment."""

import functools
import itertools

import numpy as np
from hypothesis import strategies as st
from scipy.special import logsumexp

SEMIRINGS = ["log", "max", "real"]
ZERO = {"log": -np.inf, "max": -np.inf, "real": 0.0}
TIMES = {"log": np.add, "max": np.add, "real": np.multiply}
PLUS = {"log": logsumexp, "max": np.max, "real": np.sum}


class Unrolled:
    """The joint table, with an axis for each copy of each variable."""

    def __init__(self, equation, tables, plates="", semiring="log"):
        inputs, self.output = equation.split("->")
        self.inputs, self.tables = inputs.split(","), [np.asarray(x, float) for x in tables]
        self.plates = [p for p in plates if p in inputs and p not in self.output]
        self.semiring, self.times = semiring, TIMES[semiring]
        self.sizes = {}
        for names, table in zip(self.inputs, self.tables, strict=True):
            self.sizes.update(zip(names, table.shape, strict=True))
        self.homes = {
            name: [p for p in self.plates if all(p in t for t in self.terms() if name in t)]
            for name in self.sizes
            if name not in self.plates
        }
        self.copies = [(v, at) for v, home in self.homes.items() for at in self.slices(home)]
        self.shape = [self.sizes[name] for name, _ in self.copies]
        self.grid = dict(zip(self.copies, np.indices(self.shape, sparse=True), strict=True))
        self.ground = [
            (k, self.index(names, dict(zip(around, at, strict=True))))
            for k, names in enumerate(self.inputs)
            for around in [[p for p in self.plates if p in names]]
            for at in self.slices(around)
        ]
        self.joint = self.product(self.ground)

    def terms(self):
        return [*self.inputs, self.output]

    def slices(self, plates):
        return itertools.product(*(range(self.sizes[p]) for p in plates))

    def index(self, names, at):
        return tuple(
            at[n] if n in at else self.grid[n, tuple(at[p] for p in self.homes[n])] for n in names
        )

    def product(self, ground):
        ones = np.full(self.shape, self.times.identity, float)
        return functools.reduce(self.times, (self.tables[k][i] for k, i in ground), ones)

    def collect(self, joint, index, into):
        """Write the sum of ``joint`` for each value of ``index``."""
        index = [np.asarray(i) for i in index]
        axes = tuple(
            a for a in range(joint.ndim) if all(not i.ndim or i.shape[a] == 1 for i in index)
        )
        total = PLUS[self.semiring](joint, axis=axes, keepdims=True) if axes else joint
        into[tuple(np.broadcast_to(i, total.shape) for i in index)] = (
            total if index else total.item()
        )
        return into

    def value(self):
        into = np.empty([self.sizes[name] for name in self.output])
        return self.collect(self.joint, self.index(self.output, {}), into)

    def adjoints(self):
        found = [np.full(table.shape, ZERO[self.semiring]) for table in self.tables]
        for n, (k, index) in enumerate(self.ground):
            self.collect(self.product(self.ground[:n] + self.ground[n + 1 :]), index, found[k])
        return found

    def weights(self, name):
        into = np.empty([self.sizes[axis] for axis in [*self.homes[name], name]])
        for at in self.slices(self.homes[name]):
            self.collect(self.joint, (*at, self.grid[name, at]), into)
        return into

    def position(self, assignment):
        """Index ``joint`` by values that have the variables' plates as their last axes."""
        return tuple(assignment[name][(..., *at)] for name, at in self.copies)


def random_tables(equation, sizes=None, seed=0, semiring="log", holes=0.0):
    rng, tables = np.random.default_rng(seed), []
    for names in equation.split("->")[0].split(","):
        shape = [(sizes or {}).get(name, 2) for name in names]
        table = np.asarray(rng.normal(size=shape))
        tables.append(np.where(rng.random(shape) < holes, ZERO[semiring], table))
    return tables


def hmm_equation(steps, hidden="", observed=""):
    states = [chr(0x4E00 + t) for t in range(steps + 1)]
    terms = [states[0] + hidden]
    for before, after in itertools.pairwise(states):
        terms += [before + after + hidden, after + observed]
    return ",".join(terms) + "->"


@st.composite
def plated_graphs(draw, outputs=True):
    """An equation over plates ``ijk``, and log tables with ties and ``-inf``.

    The plates form a tree, with j inside i and k beside it, so there is always a fast order.
    """
    sizes = {p: draw(st.sampled_from([2, 2, 2, 1, 0] + [3] * (p == "k"))) for p in "ijk"}
    nests = st.sampled_from(["", "i", "ij", "k"])
    homes = {name: draw(nests) for name in "abcd"[: draw(st.integers(1, 4))]}
    sizes |= {name: draw(st.integers(1, 2 if home else 3)) for name, home in homes.items()}
    terms = [draw(st.permutations(name + home)) for name, home in homes.items()]
    for nest in draw(st.lists(nests, max_size=4)):
        visible = [name for name, home in homes.items() if nest.startswith(home)]
        names = draw(st.lists(st.sampled_from(visible), max_size=3)) if visible else []
        terms.append(draw(st.permutations([*names, *nest])))
    kept = [name for name, home in homes.items() if outputs and not home and draw(st.booleans())]
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    holes = draw(st.sampled_from([0, 0.05, 0.3]))
    tables = []
    for term in terms:
        shape = [sizes[name] for name in term]
        tables.append(np.where(rng.random(shape) < holes, -np.inf, rng.integers(-1, 2, shape) / 2))
    return ",".join(map("".join, terms)) + "->" + "".join(draw(st.permutations(kept))), tables
