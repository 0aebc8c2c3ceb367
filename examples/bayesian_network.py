"""Diagnose a patient with the "Asia" Bayesian network of Lauritzen and Spiegelhalter (1988).

Adds one finding at a time, prints the marginals and the likeliest explanation beside those found by
listing all 256 cases, and saves a picture of how the beliefs move.
"""

import itertools
import math

import numpy as np
from _common import compare, parse_args, save, to_host
from matplotlib.figure import Figure

from chainprob.contraction import FactorGraph

# Each variable is yes (1) or no (0). For each: its parents, and P(yes) given their states.
NETWORK = {
    "travel": ((), 0.01),
    "smoker": ((), 0.5),
    "tuberculosis": (("travel",), [0.01, 0.05]),
    "cancer": (("smoker",), [0.01, 0.1]),
    "bronchitis": (("smoker",), [0.3, 0.6]),
    "either": (("tuberculosis", "cancer"), [[0, 1], [1, 1]]),
    "x-ray": (("either",), [0.05, 0.98]),
    "breathless": (("either", "bronchitis"), [[0.1, 0.8], [0.7, 0.9]]),
}
FINDINGS = {"breathless": 1, "x-ray": 1, "travel": 1}
DISEASES = ["tuberculosis", "cancer", "bronchitis"]


def factor_graph(device) -> FactorGraph:
    factors = []
    for name, (parents, yes) in NETWORK.items():
        with np.errstate(divide="ignore"):  # an impossible state has a log-probability of -inf
            log_table = np.log(np.stack([np.subtract(1, yes), yes], axis=-1))
        factors.append(((*parents, name), device.send(log_table)))
    return FactorGraph(factors)


def enumerate_cases(evidence: dict) -> list[tuple[float, dict]]:
    """Every case that agrees with ``evidence``, after its probability."""
    cases = []
    for states in itertools.product([0, 1], repeat=len(NETWORK)):
        case = dict(zip(NETWORK, states, strict=True))
        if evidence.items() <= case.items():
            yes = {n: np.array(p)[tuple(case[x] for x in up)] for n, (up, p) in NETWORK.items()}
            cases.append((math.prod(p if case[n] else 1 - p for n, p in yes.items()), case))
    return cases


def present(case: dict) -> str:
    return ", ".join(name for name in NETWORK if case[name])


def main() -> None:
    args = parse_args(__doc__)
    graph = factor_graph(args.device)

    graphs = {"no findings": graph}
    for name, state in FINDINGS.items():
        graphs[f"+ {name}"] = graph = graph.condition({name: state})
    beliefs = {}
    for step, seen in graphs.items():
        marginals = seen.marginals()
        beliefs[step] = {name: to_host(marginals[name])[1] for name in DISEASES}
        print(f"{step:14}", *(f"{name} {p:.3f}" for name, p in beliefs[step].items()), sep="  ")

    cases = enumerate_cases(FINDINGS)
    total = sum(p for p, _ in cases)
    compare("P(findings)", np.exp(to_host(graph.log_partition)), "enumeration", total, 9)
    draws = graph.sample(10_000)
    for name in DISEASES:
        exact = sum(p for p, case in cases if case[name]) / total
        compare(f"P({name} | findings)", to_host(marginals[name])[1], "enumeration", exact, 9)
        compare(f"share of draws with {name}", to_host(draws[name]).mean(), "enumeration", exact, 3)
    best = {name: to_host(state) for name, state in graph.map().items()}
    print(f"likeliest case: {present(best)}")
    print(f"by enumeration: {present(max(cases, key=lambda pair: pair[0])[1])}")

    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots()
    for k, name in enumerate(DISEASES):
        heights = [belief[name] for belief in beliefs.values()]
        bars = axes.bar(np.arange(len(beliefs)) + 0.27 * (k - 1), heights, 0.27, label=name)
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(range(len(beliefs)), beliefs)
    axes.set(ylabel="probability", ylim=(0, 1))
    axes.legend(loc="upper left")
    save(figure, args.out / "bayesian_network.png")


if __name__ == "__main__":
    main()
