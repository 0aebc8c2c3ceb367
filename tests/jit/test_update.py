"""``jit_update`` against ``optimizer.update``, step by step."""

import io

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import optimizer_hooks as hooks
from chainer import optimizers as O
from chainer import serializers, training

import chainprob
import chainprob.distributions as D

from support.recorded import assert_same

BATCHES = np.random.default_rng(0).normal(size=(6, 5, 3))


class Model(chainer.Chain):
    def __init__(self, dtype=np.float64):
        super().__init__()
        np.random.seed(0)
        with self.init_scope(), chainer.using_config("dtype", np.dtype(dtype)):
            self.layer = L.Linear(3, 3)
            self.scale = chainer.Parameter(1, (3,))

    def forward(self, x):
        loss = -F.mean(D.Normal(self.layer(F.cast(x, self.scale.dtype)), self.scale).log_prob(x[0]))
        chainer.report({"loss": loss}, self)
        return loss


def saved(optimizer):
    arrays = serializers.DictionarySerializer()
    arrays["model"].save(optimizer.target)
    arrays["optimizer"].save(optimizer)
    return dict(sorted(arrays.target.items()))


def eagerly(optimizer, function):
    def step(*args):
        loss = function(*args)
        optimizer.update(lambda: loss)
        return loss

    return step


def check_trains_alike(make, change=lambda optimizer, index: None, dtype=np.float64, loss=None):
    """``change`` runs before each step."""
    histories = []
    for wrap in eagerly, chainprob.jit_update:
        optimizer, history = make().setup(Model(dtype)), []
        model = optimizer.target
        step = wrap(optimizer, loss(model) if loss else model)
        for index, x in enumerate(BATCHES.astype(dtype)):
            change(optimizer, index)
            history.append((step(x), [p.grad for p in model.params(False)], saved(optimizer)))
            history[-1] = chainprob.flatten(history[-1])[0].array
        histories.append(history)
    assert_same(*histories[::-1])


OPTIMIZERS = {
    "SGD": O.SGD,
    "MomentumSGD": O.MomentumSGD,
    "RMSprop": O.RMSprop,
    "RMSprop, eps inside": lambda: O.RMSprop(eps=0.1, eps_inside_sqrt=True),
    "Adam": lambda: O.Adam(0.05, 0.8, 0.9, 1e-3),
    "AdamW": lambda: O.AdamW(0.05, eta=0.7, weight_decay_rate=0.1),
    "AMSGrad": lambda: O.AMSGrad(0.2, beta2=0.1),
    "AdaBound": lambda: O.AdaBound(0.05, gamma=0.5),
    "AMSBound": lambda: O.AMSBound(0.05, gamma=0.5),
    "AdaGrad, which has no kernel": O.AdaGrad,
    "NesterovAG, which has none": O.NesterovAG,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.quick(when=lambda dtype: dtype == "float64")
def test_optimizers(name, dtype):
    check_trains_alike(OPTIMIZERS[name], dtype=dtype)


def _restart(optimizer):
    file = io.BytesIO()
    np.savez(file, **{k[10:]: x * 2 for k, x in saved(optimizer).items() if k.startswith("opt")})
    file.seek(0)
    serializers.load_npz(file, optimizer)


def _decay_then_clip(optimizer):
    optimizer.add_hook(hooks.WeightDecay(0.3))
    optimizer.add_hook(hooks.GradientClipping(0.5))


def _clip_then_decay(optimizer):
    optimizer.add_hook(hooks.GradientClipping(0.5))
    optimizer.add_hook(hooks.WeightDecay(0.3))
    optimizer.add_hook(hooks.GradientClipping(100), "idle")


def _grow(optimizer):
    with optimizer.target.init_scope():
        optimizer.target.unused = chainer.Parameter(np.ones(2))
    optimizer.setup(optimizer.target)
    optimizer.add_hook(hooks.WeightDecay(0.3))


def _strided(optimizer):
    weights = optimizer.target.layer.W
    weights.array = np.asfortranarray(weights.array)


def _reverse_gradients(rule, param):
    param.grad = param.grad[::-1]


_reverse_gradients.call_for_each_param = True

CHANGES = {
    "rate": lambda o: setattr(o, "alpha", 0.2),
    "one rule's rate": lambda o: setattr(o.target.scale.update_rule.hyperparam, "alpha", 0.001),
    "formula": lambda o: setattr(o.hyperparam, "amsgrad", False),
    "frozen layer": lambda o: o.target.layer.disable_update(),
    "decay, then clipping": _decay_then_clip,
    "clipping, then decay": _clip_then_decay,
    "hook with no kernel": lambda o: o.add_hook(hooks.Lasso(0.1)),
    "hook that replaces gradients": lambda o: o.add_hook(_reverse_gradients),
    "hook afterwards": lambda o: o.add_hook(hooks.WeightDecay(0.5), timing="post"),
    "one rule's hook": lambda o: o.target.scale.update_rule.add_hook(hooks.WeightDecay(0.5)),
    "eager step": lambda o: o.update(o.target, BATCHES[0]),
    "snapshot": _restart,
    "new array": lambda o: setattr(o.target.scale, "array", np.full(3, 2.0)),
    "strided array": _strided,
    "new Parameter": _grow,
    "loss scale": lambda o: o.set_loss_scale(8),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps(name):
    def change(optimizer, index):
        if index == 2:
            CHANGES[name](optimizer)

    check_trains_alike(OPTIMIZERS["AMSGrad"], change)


def test_gradients_go_on_to_what_is_outside_the_target():
    found = []
    for wrap in eagerly, chainprob.jit_update:
        optimizer, other = O.SGD().setup(model := Model()), chainer.Parameter(np.ones(3))
        other.cleargrad()
        step = wrap(optimizer, lambda x, model=model, other=other: model(x * other))
        for x in BATCHES:
            step(x * model.scale)
        found.append((other.grad, saved(optimizer)))
    assert_same(*found)


def test_a_bad_parameter_raises_before_anything_changes():
    optimizer = O.Adam().setup(model := Model())
    step = chainprob.jit_update(optimizer, model)
    step(BATCHES[0])
    model.scale.array[1] = -1
    before = {name: np.copy(x) for name, x in saved(optimizer).items()}
    for _ in range(6):
        with pytest.raises(ValueError, match=r"Normal: scale must hold .* at index \(1,\)"):
            step(BATCHES[1])
    assert_same(saved(optimizer), before, tolerance=1e-300)
    model.scale.array[1] = 1
    step(BATCHES[1])
    assert optimizer.t == 2


def test_misuse():
    with pytest.raises(ValueError, match="setup"):
        chainprob.jit_update(O.SGD(), F.sum)
    with pytest.raises(TypeError, match="takes an optimizer, not Model"):
        chainprob.jit_update(Model(), F.sum)
    with pytest.raises(TypeError, match="must return a Variable, not ndarray"):
        chainprob.jit_update(O.SGD().setup(Model()), lambda x: x)(BATCHES)


def test_the_trainer(tmp_path):
    found = []
    for updater in training.StandardUpdater, chainprob.JitUpdater:
        optimizer = O.Adam().setup(Model())
        batches = chainer.iterators.SerialIterator(BATCHES.reshape(-1, 3), 5, shuffle=False)
        trainer = training.Trainer(updater(batches, optimizer), (2, "epoch"), str(tmp_path))
        trainer.extend(log := training.extensions.LogReport())
        trainer.extend(training.extensions.ExponentialShift("alpha", 0.9))
        trainer.run()
        found.append(([entry["main/loss"] for entry in log.log], saved(optimizer)))
    assert found[1][1]["optimizer/epoch"] == 2
    assert_same(*found)
