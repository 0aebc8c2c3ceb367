"""The catalogue offers all that the tests declare, and nothing that they do not."""

import inspect
import itertools

import chainer
import pytest

import chainprob
import chainprob.distributions as D

from support.cases import example
from support.declared import DEFINED, INFINITE_KL, KL_RULES, has_kl_rule
from support.families import FAMILIES

CLASSES = {
    value
    for value in map(vars(D).get, D.__all__)
    if inspect.isclass(value) and issubclass(value, chainprob.Distribution)
} - {D.ElementwiseDistribution}
# Every conformance test reads these, whichever class defines them.
DESCRIPTIVE = "batch_shape domain event_shape has_rsample is_circular params support xp".split()


def check_declared(found, declared):
    lost, undeclared = sorted(declared - found), sorted(found - declared)
    assert not lost + undeclared, f"see tests/support/declared.py: {lost=}, {undeclared=}"


def test_every_class_has_a_row():
    assert {type(example(family)) for family in FAMILIES} == CLASSES


def test_each_class_defines_its_declared_methods():
    bases = {base for cls in CLASSES for base in cls.__mro__} - set(chainprob.Distribution.__mro__)
    found = {
        (base.__name__, name)
        for base in bases
        for name, member in vars(base).items()
        if hasattr(member, "__get__") and not isinstance(member, D.parameter)
        if not name.startswith("_") and name not in DESCRIPTIVE
    }
    check_declared(found, DEFINED)


def test_the_registered_kl_rules_are_the_declared_ones():
    def packages(pair):
        return {cls.__module__.partition(".")[0] for cls in pair} - {"chainer"}

    ours = [pair for pair in chainer.distribution._KLDIVERGENCE if packages(pair) == {"chainprob"}]
    check_declared({(p.__name__, q.__name__) for p, q in ours}, KL_RULES)


def test_every_pair_without_a_rule_is_infinite_or_refused_as_declared():
    examples = {type(d): d for d in map(example, FAMILIES)}
    for (P, p), (Q, q) in itertools.product(examples.items(), repeat=2):
        if (P.__name__, Q.__name__) in INFINITE_KL:
            assert chainprob.kl_divergence(p, q).item() == float("inf"), (P, Q)
        elif not has_kl_rule(P, Q):
            with pytest.raises(NotImplementedError, match=f"{P.__name__} to {Q.__name__}"):
                chainprob.kl_divergence(p, q)
    assert set(itertools.chain(*INFINITE_KL)) <= {cls.__name__ for cls in examples}
