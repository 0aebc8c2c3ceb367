"""Mistakes that are easy to make get an answer that names the mend."""

import warnings

import chainer
import numpy as np
import pandas as pd
import pytest

import chainprob
import chainprob.distributions as D
import chainprob.transforms as T
from chainprob import links
from chainprob.kernels import _buffers

from support import host


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: D.Bernoulli(p=1.0000001), r"but is 1\.0000001$"),
        (lambda: D.Bernoulli(p=np.array([0, 1 + 1e-12])), r"is 1\.000000000001 at index \(1,\)"),
        (lambda: D.Binomial(3.00001, 0.5), r"but is 3\.00001$"),
        (lambda: D.Categorical([0.5, 0.4999]), r"its sum is 0\.999(9|899)"),
        (lambda: D.Categorical(np.full((2, 20), 0.1)), r"at index \(0,\): its sum is 2$"),
        (lambda: D.Categorical([-0.5, 1.5]), r"entry \[0\] is -0\.5$"),
        (lambda: D.Categorical(logit=[0] * 9 + [np.inf]), r"entry \[9\] is inf$"),
        (lambda: D.Categorical(logit=[-np.inf] * 9), "every entry is -inf"),
        (lambda: D.Dirichlet([1] * 9 + [0]), r"entry \[9\] is 0\.0$"),
        (lambda: D.OrderedLogistic(0, [*range(9), 8]), r"entry \[9\] is 8\.0$"),
        (lambda: D.Normal(np.zeros(1, "f"), 1e-50), r"is 0\. \(once rounded to float32\)"),
        (
            lambda: D.HiddenMarkovModel([0], [[0]], D.Normal([0], 1)).log_prob(
                [0, 0], lengths=1.0000001
            ),
            r"but is 1\.0000001",
        ),
    ],
)
def test_a_bad_value_shows_why(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: D.Categorical(logits=[0, 0]), "'logits': did you mean 'logit'"),
        (lambda: D.Bernoulli(probs=0.5), "'probs': did you mean 'p'"),
        (lambda: D.Laplace(location=0, scale=1), "Laplace .*did you mean 'loc'"),
        (lambda: D.Poisson(rate=1), "'rate': .*Its arguments are lam, "),
        (lambda: D.Poisson(lam="1"), "must hold real numbers"),
    ],
)
def test_an_unknown_keyword_is_answered_with_the_known(build, message):
    with pytest.raises(TypeError, match=message):
        build()


@pytest.mark.parametrize(
    ("q", "mend"),
    [
        (D.Normal(0, 1), "Independent(q.expand((3,)), 1)"),
        (D.Normal([0, 0, 0], 1), "Independent(q, 1)"),
        (D.Normal([[0], [1]], 1), "Independent(q.expand((2, 3)), 1)"),
    ],
)
@pytest.mark.parametrize(
    "p", [D.Independent(D.Normal([0, 0, 0], 1), 1), D.MultivariateNormal([0, 0, 0], np.eye(3))]
)
def test_a_prior_of_scalars_is_to_be_wrapped(p, q, mend):
    with pytest.raises(NotImplementedError) as caught:
        chainprob.kl_divergence(p, q)
    assert str(caught.value).endswith(f"in place of q, pass {mend}")
    assert "register_kl" not in str(caught.value)
    chainprob.kl_divergence(p, eval(mend, {"Independent": D.Independent, "q": q}))
    with pytest.raises(NotImplementedError, match=r"in place of p, pass Independent\(p"):
        chainprob.kl_divergence(q, p)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("Categorical", lambda it: D.MixtureSameFamily(it, D.Normal([0, 1], 1))),
        ("Normal", D.Independent),
        ("Normal", lambda it: D.Truncated(it, 0)),
        ("Normal", lambda it: chainprob.kl_divergence(it, D.Normal(0, 1))),
        ("Exp", lambda it: T.Compose([it])),
        ("Generator", lambda it: D.Normal(0, 1).sample(rng=it)),
    ],
)
def test_another_librarys_class_comes_with_its_module(name, use):
    with pytest.raises(TypeError, match=rf"not torch\.things\.{name}"):
        use(type(name, (), {"__module__": "torch.things"})())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "score",
    [
        lambda m: D.Normal(m, m).log_prob(m),
        lambda m: D.Categorical(logit=m).entropy,
        lambda m: D.MultivariateNormal([0, 1], m).log_prob(m),
        lambda m: D.Dirichlet(m).variance,
        lambda m: T.Softmax()(m) ** 2,
        chainprob.functions.logdet,
    ],
)
def test_a_variable_that_holds_a_matrix(score):
    found = []
    for kind in (np.matrix, np.array):
        m = chainer.Variable(kind([[2.0, 1], [1, 3]]))
        y = score(m)
        chainer.functions.sum(y).backward()
        assert type(y.array) is np.ndarray
        found.append((y.array, np.asarray(m.grad)))
    for a, b in zip(*found, strict=True):
        np.testing.assert_allclose(a, b, 1e-12)


FRAME = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.0, 1.0], "c": [True, None]})


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *[(pd.Series([1, None], dtype=t), [1, np.nan]) for t in ("Int64", "boolean", "Float32")],
        (pd.array([True, None], "boolean"), [1, np.nan]),
        (pd.Series([1, None], dtype="category"), [1, np.nan]),
        (FRAME, [[1, 0, 1], [np.nan, 1, np.nan]]),
        (FRAME[["a", "b"]].to_numpy(), [[1, 0], [np.nan, 1]]),
        ([1, pd.NA], [1, np.nan]),
        (pd.NA, np.nan),
    ],
)
def test_missing_values_of_pandas_are_nan(data, expected):
    d, before = D.Normal(0, 1), repr(data)
    np.testing.assert_allclose(host(d.log_prob(data)), host(d.log_prob(expected)), 1e-6)
    assert repr(data) == before


def test_text_in_a_frame_is_still_refused():
    with pytest.raises(TypeError, match="not strings"):
        D.Normal(0, 1).log_prob(FRAME.assign(d=["1", None]))


def test_the_size_of_the_pool(monkeypatch):
    monkeypatch.setenv("CHAINPROB_POOL_MB", "0.5")
    assert _buffers.megabytes("CHAINPROB_POOL_MB", 256) == 2**19
    for text in ("1GB", "inf", "nan"):
        monkeypatch.setenv("CHAINPROB_POOL_MB", text)
        with pytest.raises(ValueError, match=f"CHAINPROB_POOL_MB must be a number .*'{text}'"):
            _buffers.megabytes("CHAINPROB_POOL_MB", 256)


def test_a_float64_head_on_float32_input_warns():
    h, start = np.ones((5, 4), "f"), (D.Normal, np.zeros(6), np.ones(6))
    with pytest.warns(UserWarning, match=r"float64 results on float32 input.*dtype=np\.float32"):
        assert links.DistributionHead(*start)(h).sample().dtype == np.float64
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        links.DistributionHead(*start)(h.astype("d"))
        for dtype in (np.float32, np.float64):
            assert links.DistributionHead(*start, dtype=dtype)(h).sample().dtype == dtype
