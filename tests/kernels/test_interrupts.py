"""Ctrl-C stops machine code. Each test shows that by the work left undone, not by the clock."""

import signal
import threading

import chainer
import numpy as np
import pytest

import chainprob.distributions as D
from chainprob.kernels._llvm import stopping, threads

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals"),
    pytest.mark.usefixtures("ctrl_c_raises"),
]


def hidden_markov_model(steps):
    emission = D.Normal(np.linspace(0, 1, 1000), 1)
    return D.HiddenMarkovModel(np.zeros(1000), np.eye(1000), emission).log_prob(np.ones(steps))


def kalman_filter(steps):
    noise = D.MultivariateNormal(np.zeros(100), np.eye(100))
    model = D.LinearGaussianSSM(noise, np.eye(100) / 2, noise, np.eye(100), noise)
    return model.log_prob(np.ones((steps, 100)))


def quantiles(size):
    return D.Beta(np.array(2.0), 3).icdf(np.linspace(0.1, 0.9, size))


def broadcast_sum(size):
    rows = D.Independent(D.Cauchy(np.linspace(0, 1, size)[:, None], np.ones(size)), 1)
    return rows.log_prob(np.ones(size))


@pytest.mark.parametrize(
    ("call", "size", "output"),
    [
        (hidden_markov_model, 2000, -4),
        (kalman_filter, 200, -4),
        (quantiles, 2_000_000, -1),
        (broadcast_sum, 40_000, -1),
    ],
)
def test_a_signal_ends_a_long_call_early(monkeypatch, call, size, output):
    run_kernel, share, results = threads.run_kernel, threads.share, []
    ended = threading.Event()

    def marked(code, numbers, operands, parts, is_long):
        if is_long:
            results.append(operands[output].reshape(-1))
            results[0].fill(-123)
        run_kernel(code, numbers, operands, parts, is_long)

    def interrupt_once_begun():
        while not ended.wait(0.001) and (results[0][[0, -1]] == -123).all():
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def watched(*args):
        if results:
            threading.Thread(target=interrupt_once_begun).start()
        share(*args)
        if results:
            ended.set()

    monkeypatch.setattr(threads, "run_kernel", marked)
    monkeypatch.setattr(threads, "share", watched)
    with pytest.raises(KeyboardInterrupt), chainer.no_backprop_mode():
        call(size)
    assert ended.wait(60)
    assert (results[0] == -123).mean() > 0.5
    monkeypatch.undo()
    assert np.isfinite(call(3).array).all()


def test_a_long_call_gives_the_same_bits_as_a_short_one(monkeypatch):
    calls, run_stoppable = [], stopping.run_stoppable
    monkeypatch.setattr(stopping, "run_stoppable", lambda f: calls.append(run_stoppable(f)))
    on_a_thread = hidden_markov_model(20).array
    assert calls
    monkeypatch.setattr(stopping, "run_stoppable", lambda work: work(stopping.NEVER))
    assert hidden_markov_model(20).array == on_a_thread


def test_python_parts_are_dropped_after_an_interrupt():
    begun = []

    def work(start, stop):
        begun.append(start)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.in_parts(work, 1000, 1000)
    assert len(begun) <= threads.thread_count()
