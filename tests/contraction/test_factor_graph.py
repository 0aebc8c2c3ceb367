import pickle

import chainer
import numpy as np
import pytest
from contraction.oracle import Unrolled, hmm_equation, plated_graphs, random_tables
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from chainprob.contraction import FactorGraph
from chainprob.testing import check_grads

from support import host, leaf, slopes

INF = np.inf
EQUATIONS = """
a,b-> ab,bc,ca-> aba,b-> ai-> ai,abi,bci,cdi-> ,ai,abij-> a,ai,bij-> aij,abij,bcij->
a,abi,bcij,cdij-> jbai,ia,ck-> ai,bj,aij,bij->
""".split()
EQUATIONS += [hmm_equation(3, "i", "ij")]


def graph_of(equation, tables):
    terms = equation.split("->")[0].split(",")
    plates = [plate for plate in "ijk" if plate in equation]
    return FactorGraph(zip(map(tuple, terms), tables, strict=True), plates)


def on_host(values):
    return {name: host(value) for name, value in values.items()}


def check_queries(equation, tables, device):
    graph = graph_of(equation, device.send(tables))
    summed, best = (Unrolled(equation, tables, "ijk", semiring) for semiring in ("log", "max"))
    total = summed.value()
    assert_allclose(host(graph.log_partition), total, rtol=1e-10, atol=1e-12)
    if total == -INF:
        for query in (graph.marginals, graph.max_marginals, graph.map, lambda: graph.sample(1)):
            with pytest.raises(ValueError, match="every assignment is impossible"):
                query()
        assert host(graph.log_prob(dict.fromkeys(summed.homes, 0))) == -INF
        return
    marginals, max_marginals = on_host(graph.marginals()), on_host(graph.max_marginals())
    assert list(marginals) == list(max_marginals) == list(summed.homes)
    for name in summed.homes:
        assert marginals[name].shape == graph.shapes[name]
        assert_allclose(marginals[name], np.exp(summed.weights(name) - total), rtol=1e-10)
        assert_allclose(max_marginals[name], best.weights(name), rtol=1e-10, atol=1e-12)
    assert_allclose(best.joint[best.position(on_host(graph.map()))], best.value(), atol=1e-12)
    draws = graph.sample(7, device.xp.random.default_rng(0))
    scores = summed.joint[summed.position(on_host(draws))] - total
    assert np.isfinite(scores).all()
    assert_allclose(host(graph.log_prob(draws)), scores, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("equation", EQUATIONS)
def test_queries_agree_with_enumeration(equation, device):
    sizes = {} if equation.count("ij") > 1 else {"a": 3, "j": 3}
    for holes in (0, 0.1):
        check_queries(equation, random_tables(equation, sizes, 1, holes=holes), device)


@settings(max_examples=150)
@given(plated_graphs(outputs=False))
def test_generated_graphs_agree_with_enumeration(graph):
    check_queries(*graph, chainer.get_device("@numpy"))


def test_map_is_consistent_when_every_max_marginal_ties(device):
    differ = leaf(-np.eye(2), device=device)
    ring = ["north", "east", "south", "west"]
    graph = FactorGraph([((ring[n - 1], ring[n]), differ) for n in range(4)])
    assert not np.any(list(on_host(graph.max_marginals()).values()))
    best = graph.map()
    assert [host(best[name]) for name in ring] in ([0, 1, 0, 1], [1, 0, 1, 0])
    assert (best["east"].dtype, best["east"].shape, best["east"].device) == (np.int64, (), device)


@pytest.mark.parametrize("equation", ["ab,bc,ca->", "a,bai,jbi->", "ai,ciab,jbi,cd->"])
def test_draws_follow_the_joint_distribution(equation, device):
    tables = [table / 3 for table in random_tables(equation, seed=4, holes=0.05)]
    right, count = Unrolled(equation, tables, "ij"), 20_000
    draws = graph_of(equation, device.send(tables)).sample(count, device.xp.random.default_rng(0))
    seen = np.zeros(right.joint.shape)
    np.add.at(seen, right.position(on_host(draws)), 1)
    expected = count * np.exp(right.joint - right.value())
    assert not seen[expected == 0].any()
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_seeds_fix_the_draws():
    graph = FactorGraph([("x", np.zeros(5))])

    def from_global():
        np.random.seed(0)
        return graph.sample(50)["x"].array

    assert_array_equal(from_global(), from_global())
    a, b, c = (graph.sample(50, np.random.default_rng(seed))["x"].array for seed in (1, 1, 2))
    assert (a == b).all()
    assert (a != c).any()
    assert graph.sample(0)["x"].shape == graph.log_prob(graph.sample(0)).shape == (0,)


def test_values_follow_the_order_of_plates():
    table = np.random.default_rng(0).normal(size=(2, 4, 3))
    graph = FactorGraph([(("row", "x", "column"), table)], plates=("column", "row"))
    assert graph.shapes == {"x": (3, 2, 4)}
    assert_array_equal(graph.map()["x"].array, table.argmax(axis=1).T)
    assert_array_equal(graph.marginals()["x"].array.argmax(axis=-1), table.argmax(axis=1).T)
    assert_allclose(
        (graph.log_prob(graph.map()) + graph.log_partition).array, table.max(axis=1).sum()
    )


def test_conditioning_agrees_with_enumeration(device):
    equation = "a,abi,bci->"
    tables = random_tables(equation, {"i": 3, "c": 3})
    graph = graph_of(equation, device.send(tables))
    observed = graph.condition(
        {"c": device.send(np.array([2, -1, 0]))}, mask={"c": [True, False, True]}
    ).condition({"a": True})
    pins = [[-INF, 0], [[-INF, -INF, 0], [0, 0, 0], [0, -INF, -INF]]]
    right = Unrolled("a,abi,bci,a,ic->", tables + pins, "i")
    assert_allclose(host(observed.log_partition), right.value(), rtol=1e-10)
    for name, marginal in observed.marginals().items():
        assert_allclose(host(marginal), np.exp(right.weights(name) - right.value()), rtol=1e-10)
    assert right.joint[right.position(on_host(observed.map()))] == right.joint.max()
    assert (host(observed.sample(20)["c"])[:, ::2] == [2, 0]).all()
    assert_allclose(host(observed.log_prob({"a": [0, 1]})), [-INF, 0], atol=1e-12)
    assert_allclose(host(graph.log_partition), Unrolled(equation, tables, "i").value(), rtol=1e-10)


def test_log_prob_sums_out_what_is_not_given_and_broadcasts(device):
    equation = "a,abi,bci->"
    tables = random_tables(equation)
    graph, right = graph_of(equation, device.send(tables)), Unrolled(equation, tables, "i")
    pairs = np.indices((2, 2)).transpose(1, 2, 0)
    found = graph.log_prob({"a": [[[0]], [[1]]], "c": device.send(pairs)})
    assert_allclose(np.exp(host(found)), np.exp(right.joint - right.value()).sum((1, 2)), 1e-10)
    assert host(graph.log_prob({})) == 0
    odd = graph.log_prob({"a": [-1, 2, 0.5, np.nan]})
    assert_array_equal(host(odd), [-INF, -INF, -INF, np.nan])


def test_impossible_evidence(device):
    same = leaf([[0, -INF], [-INF, 0]], device=device)
    graph = FactorGraph([(("x", "y"), same)]).condition({"x": 0, "y": 1})
    for result in (graph.log_partition, graph.log_prob({"x": 0}), graph.log_prob({})):
        assert host(result) == -INF
        assert_array_equal(slopes(result, same)[0], 0)
    for query in ("marginals", "max_marginals", "map"):
        with pytest.raises(ValueError, match=f"FactorGraph.{query}: every assignment is imposs"):
            getattr(graph, query)()


def test_nan_gives_nan_or_an_error():
    graph = FactorGraph([("x", [0, np.nan]), ("y", [0, 1])])
    assert np.isnan([graph.log_partition.array, *graph.marginals()["y"].array]).all()
    for query in (graph.map, lambda: graph.sample(1)):
        with pytest.raises(ValueError, match="NaN or"):
            query()


@pytest.mark.parametrize(
    "query",
    [
        lambda graph: graph.log_partition,
        lambda graph: graph.marginals()["b"],
        lambda graph: graph.max_marginals(),
        lambda graph: graph.log_prob({"b": [[0, 1], [1, 1], [1, 2]]}),
    ],
)
def test_gradients(query):
    def f(*tables):
        graph = graph_of("a,abi->", tables)
        return query(graph.condition({"b": 1}, mask={"b": [False, True]}))

    check_grads(f, *random_tables("a,abi->"), order=2)


def test_float32_marginals_survive_a_large_total():
    table = np.random.default_rng(0).normal(-100, 1, (50_000, 3)).astype(np.float32)
    marginal = FactorGraph([(("n", "z"), table)], "n").marginals()["z"]
    weights = np.exp(table.astype(float))
    assert marginal.dtype == np.float32
    assert_allclose(marginal.array, weights / weights.sum(axis=1, keepdims=True), rtol=1e-6)


def test_a_graph_follows_its_parameters_and_pickles():
    weight = chainer.Parameter(np.zeros(2))
    graph = FactorGraph({("x", "y"): np.zeros((2, 2), int), "x": weight}).condition({"y": 0})
    with chainer.no_backprop_mode():
        assert_allclose(graph.log_partition.array, np.log(2))
    weight.array = np.log([1.0, 3.0])
    assert_allclose(slopes(graph.log_partition, weight)[0], [0.25, 0.75])
    assert_allclose(pickle.loads(pickle.dumps(graph)).log_partition.array, np.log(4))
    assert repr(graph) == "FactorGraph(2 factors, 2 variables, plates=())"


def test_a_thousand_variables():
    stay = np.log([[0.9, 0.1], [0.1, 0.9]])
    graph = FactorGraph([((f"z{t}", f"z{t + 1}"), stay) for t in range(1000)]).condition({"z0": 1})
    assert_allclose(graph.log_partition.array, 0, atol=1e-10)
    assert all(value.array == 1 for value in graph.map().values())


ZEROS = np.zeros((2, 2))


@pytest.mark.parametrize(
    ("factors", "plates", "error", "message"),
    [
        ([], (), ValueError, "at least one factor"),
        (3, (), TypeError, "FactorGraph: factors must be a list of pairs"),
        ([ZEROS], (), TypeError, "factor 0 must be a pair"),
        ([((0, 1), ZEROS)], (), TypeError, "names of factor 0 must be a string"),
        (
            [("xy", ZEROS)],
            (),
            ValueError,
            r"factor 0 has shape \(2, 2\), but its axes are named \('xy',\)",
        ),
        (
            [(("x", "y"), ZEROS), ("y", [0] * 3)],
            (),
            ValueError,
            "'y' has size 2 in factor 0, but 3",
        ),
        ([("x", [])], (), ValueError, "'x' has no states"),
        ([(("x", "day"), ZEROS)], ["days"], ValueError, "no factor has the plate 'days'"),
        ([(("x", "day"), ZEROS)], ["day"] * 2, ValueError, "listed twice"),
        (
            [
                (("taste", "user"), ZEROS),
                (("genre", "film"), ZEROS),
                (("taste", "genre", "user", "film"), np.zeros((2,) * 4)),
            ],
            ("user", "film"),
            ValueError,
            r"no polynomial-time order: 'taste' \(in 'user'\) and 'genre' \(in 'film'\)",
        ),
    ],
)
def test_bad_graphs(factors, plates, error, message):
    with pytest.raises(error, match=message):
        FactorGraph(factors, plates)


@pytest.mark.parametrize(
    ("method", "args", "error", "message"),
    [
        ("condition", [{"y": 0}], ValueError, "'y', which is in no factor"),
        ("condition", [{"day": 0}], ValueError, "'day', which is a plate"),
        ("condition", [{"x": [0, -1]}], ValueError, r"is -1 at index \(1,\), but its states"),
        ("condition", [{"x": 0.5}], ValueError, "is 0.5 at index"),
        ("condition", [{"x": [0] * 3}], ValueError, r"\(3,\), but its plates have shape \(2,\)"),
        ("condition", [{}, {"x": True}], ValueError, "a mask but no evidence"),
        ("condition", [{"x": 0}, {"x": 2}], ValueError, "only True and False"),
        ("condition", [[("x", 0)]], TypeError, "must be a dict"),
        ("log_prob", [{"y": 0}], ValueError, "in no factor"),
        ("log_prob", [{"x": [0] * 3}], ValueError, r"\(3,\), but its plates have shape \(2,\)"),
        ("sample", [-1], ValueError, "must not be negative"),
        ("sample", [(3,)], TypeError, "n must be an int"),
        ("sample", [1, 0], TypeError, "rng must be"),
        ("sample", [10**12], ValueError, "chainprob_max_elements"),
    ],
)
def test_bad_queries(method, args, error, message):
    graph = FactorGraph([(("x", "day"), ZEROS)], "day")
    with pytest.raises(error, match=message):
        getattr(graph, method)(*args)
