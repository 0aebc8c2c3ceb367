"""However Links and Parameters are nested, Chainer's tools reach each of them once."""

import copy
import pickle
from pathlib import Path

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D
from chainprob import Distribution, flatten, links, transforms
from chainprob._cache import reachable
from chainprob.links import Trainable

from support.links import plain_numpy, shaken  # noqa: F401

SNAPSHOT = Path(__file__).with_name("snapshot_format_1.npz")
X = np.array([[0.3, -1.2], [1.5, 0.4], [-2, 0.7]])
CONTEXT = np.array([0.5])


def grid_mixture(mixing, rows):
    return D.Mixture(mixing, [component for row in rows for component in row])


class Model(chainer.Chain):
    """Lists in lists, at several depths. The snapshot was saved from this, so do not change it."""

    def __init__(self):
        super().__init__()
        small = {"hidden": 2, "dtype": np.float64}
        shift, scale = chainer.Parameter(np.zeros(2)), chainer.Parameter(np.ones(2))
        affine = transforms.Affine(shift, np.array([1.0, 2]))
        composed = transforms.Compose(
            [transforms.Affine(0, scale), links.AffineCoupling(2, **small)]
        )
        layers = [
            [links.SplineCoupling(2, num_bins=3, **small), [affine]],
            links.MaskedAutoregressive(2, context_size=1, **small).inv,
            (composed, [[links.SplineAutoregressive(2, num_bins=2, flip=True, **small)]]),
        ]
        head = links.DistributionHead(D.Gumbel, np.zeros(2), 1, in_size=1)
        rows = [
            [links.Flow(2, layers), Trainable(D.MultivariateNormal, np.ones(2), np.eye(2))],
            [Trainable(D.Independent, head, 1)],
            [D.Independent(D.Laplace(chainer.Parameter(np.zeros(2)), np.ones(2)), 1)],
        ]
        mixing = Trainable(D.Categorical, np.array([0.4, 0.3, 0.2, 0.1]))
        with self.init_scope():
            self.density = Trainable(grid_mixture, mixing, rows)

    def forward(self):
        return self.density(self.device.send(CONTEXT)).log_prob(self.device.send(X))


@pytest.fixture
def model():
    np.random.seed(0)
    return shaken(Model(), 0.2)


def leaves(result):
    """The ids of the Parameters behind a result, found from the graph alone."""
    found, stack, seen = set(), [result.node], set()
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            stack.extend(node.creator_node.inputs if node.creator_node else ())
            if isinstance(node.get_variable_or_none(), chainer.Parameter):
                found.add(id(node.get_variable()))
    return found


def assert_consistent(model):
    assert sorted(leaves(model())) == sorted(map(id, model.params()))


def test_an_optimizer_moves_every_parameter(model):
    assert_consistent(model)
    before = [parameter.array.copy() for parameter in model.params()]
    loss = -model().array.sum()
    chainer.optimizers.SGD(1e-3).setup(model).update(lambda: -F.sum(model()))
    assert all((p.array != old).any() for p, old in zip(model.params(), before, strict=True))
    assert -model().array.sum() < loss


COPIERS = {
    "share": lambda model: model.copy("share"),
    "copy": lambda model: model.copy("copy"),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "flatten": lambda model: flatten(model)[1](flatten(model)[0].array.copy()),
}


@pytest.mark.parametrize("how", COPIERS)
def test_copies(model, how):
    expected, other = model().array, COPIERS[how](model)
    np.testing.assert_array_equal(other().array, expected)
    assert_consistent(other)
    assert_consistent(model)
    assert not leaves(other()) & leaves(model())
    moved = shaken(other, 0.1)().array
    np.testing.assert_array_equal(model().array, moved if how == "share" else expected)


def test_a_copy_that_starts_again(model):
    other = model.copy("init")
    assert_consistent(other)
    fresh = dict(other.namedparams())
    np.testing.assert_allclose(other.density.mixing().p.array, [0.4, 0.3, 0.2, 0.1])
    assert not fresh["/density/rows/0/0/transforms/0/0/network/1/W"].array.any()
    assert fresh["/density/rows/0/0/transforms/0/0/network/0/W"].array.all()


def test_saving_and_copyparams(model, tmp_path):
    loaded, copied = Model(), Model()
    chainer.serializers.save_npz(tmp_path / "model.npz", model)
    chainer.serializers.load_npz(tmp_path / "model.npz", loaded)
    copied.copyparams(model)
    np.testing.assert_array_equal(loaded().array, model().array)
    np.testing.assert_array_equal(copied().array, model().array)


def test_the_stored_snapshot_loads():
    model = Model()
    chainer.serializers.load_npz(SNAPSHOT, model)
    with np.load(SNAPSHOT) as stored:
        assert sorted(stored) == sorted(name[1:] for name, _ in model.namedparams())
    np.testing.assert_allclose(
        model().array, [-3.6946616964, -3.0714721479, -3.9521979651], rtol=1e-9
    )


def test_to_device_and_back(model, gpu):
    expected = model().array
    moved = model.copy("share").to_device(gpu)
    assert all(isinstance(parameter.array, gpu.xp.ndarray) for parameter in moved.params())
    assert all(
        v.device == gpu
        for _, v in reachable(moved.density._held)
        if isinstance(v, chainer.Variable)
    )
    np.testing.assert_array_equal(model().array, expected)
    np.testing.assert_array_equal(moved.to_device("@numpy")().array, expected)
    assert_consistent(moved)


class Bare(Distribution):
    def __init__(self, loc):
        self.loc = loc


def test_constants_move_too_but_not_the_users_own(gpu):
    base, bare = D.Normal(np.zeros(2), 1), Bare(np.zeros(2))
    parts = [
        [base, bare, np.ones(2)],
        D.Normal(0, 1),
        Trainable(D.Normal, 0, 1, fixed=["loc", "scale"]),
    ]
    link = Trainable(lambda parts: parts, parts).to_device(gpu)
    (first, second, array), numbers, fixed = link()
    assert all(isinstance(a, gpu.xp.ndarray) for a in (first.loc.array, second.loc, array))
    assert numbers.xp is fixed.xp is gpu.xp
    assert base.xp is np
    assert isinstance(bare.loc, np.ndarray)


def test_a_head_on_a_gpu(gpu):
    head = links.DistributionHead(
        D.Normal, gpu.send(np.array([1.0, 2])), 1, shared="scale", initialW=0.5
    )
    h = gpu.send(np.ones((3, 4)))
    mean = head(h).loc
    mean.grad = gpu.send(np.ones((3, 2)))
    mean.backward()
    np.testing.assert_allclose(chainer.backends.cuda.to_cpu(mean.array), [[3, 4]] * 3)
    np.testing.assert_allclose(chainer.backends.cuda.to_cpu(head.W_loc.grad), 3)


def test_tied_parameters_are_updated_once_and_stay_tied():
    scale, laplace = chainer.Parameter(np.ones(())), Trainable(D.Laplace, np.zeros(()), 1)
    rows = [[Trainable(D.Normal, 0, scale), laplace], [Trainable(D.Normal, 1, scale), laplace]]
    link = Trainable(grid_mixture, D.Categorical([0.25] * 4), rows)
    for each in link, link.copy("share"), link.copy("copy"):
        assert sorted(leaves(each().log_prob(0.3))) == sorted(map(id, each.params()))
        assert len(list(each.params())) == 5
    chainer.optimizers.SGD(0.1).setup(link).update(lambda: -link().log_prob(0.3))
    assert scale.item() == pytest.approx(1 - 0.1 * scale.grad)
    other = link.copy("copy")
    other.cleargrads()
    other.addgrads(link)
    assert other["rows/0/0"].scale.grad == scale.grad


def test_a_chain_list_is_a_list():
    components = chainer.ChainList(Trainable(D.Normal, 0, 1), Trainable(D.Laplace, 0, 1))
    link = Trainable(D.Mixture, D.Categorical([0.5, 0.5]), components)
    assert link().prob(0).item() == pytest.approx(0.25 + stats.norm.pdf(0) / 2)
    assert "/components/1/raw_loc" in dict(link.namedparams())
