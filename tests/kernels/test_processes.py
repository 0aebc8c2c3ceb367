"""Lazy imports, the disk cache, threads and forks, each in a new interpreter."""

import ast
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import chainprob

PRELUDE = """
import sys
import numpy as np
import chainprob.distributions as D

def score(size=300_000):
    x = np.linspace(-3, 3, size)
    found = D.Normal(0.5, np.array(2.0)).log_prob(x).array
    exact = -0.5 * ((x - 0.5) / 2) ** 2 - np.log(2 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(found, exact, rtol=1e-14)
    return found.sum()

def count_compiles():
    from chainprob.kernels._llvm import machine_code
    made, compile = [], machine_code._compile
    machine_code._compile = lambda *args: made.append(args) or compile(*args)
    return made
"""
# Prints whether anything had to be compiled.
REPORT = "made = count_compiles(); score(50_000); print(min(len(made), 1))"
REPORT_LOOP = """
    made = count_compiles()
    found = D.MultivariateNormal(np.zeros(2), np.eye(2) + np.zeros((9, 2, 2))).entropy.array
    np.testing.assert_allclose(found, np.log(2 * np.pi * np.e))
    print(min(len(made), 1))
"""


def start(code, cache, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        env={**os.environ, "CHAINPROB_CACHE_DIR": str(cache), **environment},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def test_the_compiler_is_imported_on_first_need(tmp_path):
    code = "print('llvmlite' in sys.modules); score(8); print('llvmlite' in sys.modules)"
    assert finish(start(code, tmp_path)).split() == ["False", "True"]


def test_numbas_switch_still_keeps_to_numpy(tmp_path):
    code = "score(); print('llvmlite' in sys.modules)"
    assert finish(start(code, tmp_path, NUMBA_DISABLE_JIT="1")) == "False"


def test_numpy_serves_where_memory_cannot_be_made_executable(tmp_path):
    code = """
        from llvmlite import binding

        def refuse():
            raise PermissionError

        binding.check_jit_execution = refuse
    """
    for report in REPORT, REPORT_LOOP:
        assert finish(start(textwrap.dedent(code) + textwrap.dedent(report), tmp_path)) == "0"


def test_processes_fill_the_cache_together_and_the_next_compiles_nothing(tmp_path):
    for process in [start(REPORT, tmp_path) for _ in range(3)]:
        finish(process)
    assert finish(start(REPORT, tmp_path)) == "0"
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".o"}
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0


def flip_middle(data):
    middle = len(data) // 2
    return data[:middle] + bytes(b ^ 0xFF for b in data[middle : middle + 64]) + data[middle + 64 :]


@pytest.mark.parametrize("report", [REPORT, REPORT_LOOP], ids=["formula", "loop"])
@pytest.mark.exhaustive
def test_a_corrupt_cache_is_rebuilt(tmp_path, report):
    finish(start(report, tmp_path))
    for damage in flip_middle, lambda data: data[:9]:
        for path in tmp_path.rglob("*.o"):
            path.write_bytes(damage(path.read_bytes()))
        assert finish(start(report, tmp_path)) == "1"
    assert finish(start(report, tmp_path)) == "0"


@pytest.mark.exhaustive
def test_a_cache_that_cannot_be_created_is_done_without(tmp_path):
    (tmp_path / "file").write_text("not a folder")
    assert finish(start(REPORT, tmp_path / "file")) == "1"


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.exhaustive
def test_a_read_only_cache(tmp_path, filled):
    if filled:
        finish(start(REPORT, tmp_path))
    # Permissions do not bind root, so the child refuses its own writes to the folder.
    code = f"""
        def refuse(event, args):
            writes = event == "os.mkdir" or (event == "open" and args[2] & 3)
            if writes and str(args[0]).startswith({str(tmp_path)!r}):
                raise PermissionError(args[0])
        sys.addaudithook(refuse)
        {REPORT}
    """
    before = sorted(tmp_path.rglob("*"))
    finish(start(code, tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    finish(start(REPORT, tmp_path))
    assert not list((tmp_path / "kernels").iterdir())


def test_threads_and_forked_children(tmp_path):
    code = """
        import concurrent.futures, multiprocessing, chainer

        multiprocessing.set_start_method("fork")  # no longer the default in Python 3.14
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            sums = set(pool.map(lambda _: score(), range(60)))

        class Scores(chainer.dataset.DatasetMixin):
            def __len__(self):
                return 6

            def get_example(self, i):
                D.Bernoulli(logit=np.zeros(200_000)).log_prob(1)  # compiles in the child
                return score()

        with chainer.iterators.MultiprocessIterator(
            Scores(), 6, repeat=False, n_processes=2, shared_mem=1000, dataset_timeout=None
        ) as batches:
            print(len(sums | set(batches.next())))
    """
    assert finish(start(code, tmp_path, NUMBA_NUM_THREADS="4")) == "1"


FIRST_USES = """
def first_uses():
    import chainprob
    score()
    D.Gamma(2.0, 1.0).cdf(1.0), D.Normal(0, 1).cdf(1.0)
    many = np.eye(3) + np.zeros((5000, 3, 3))
    D.MultivariateNormal(np.zeros(3), many).log_prob(np.ones(3))
    D.MultivariateNormal(np.zeros(3), many[0]).log_prob(np.ones(3))
    thin = D.LowRankMultivariateNormal(np.zeros(99), np.ones((99, 2)), np.ones(99))
    thin.log_prob(np.ones((999, 99)))
    D.HiddenMarkovModel([0, 0], np.eye(2), D.Normal([0, 1], 1)).log_prob(np.ones(9999))
    chainprob.contraction.einsum("ab,bc,cd->", *[np.ones((2, 2))] * 3)
    chainprob.optimize.minimize(lambda x: x * x, 1.0)
    chainprob.estimators, chainprob.links
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_a_first_import_leaves_a_child_that_works():
    """A thread stops inside some of its imports until the main thread has begun to fork."""
    code = """
        import faulthandler, os, queue, threading, warnings
        import numpy.testing  # score() uses it, and that import is not the library's to guard
        from chainprob.kernels._fork import no_fork

        warnings.simplefilter("ignore", DeprecationWarning)
        paused, forking, parent = queue.Queue(), threading.Semaphore(0), os.getpid()
        os.register_at_fork(before=forking.release)
        stops, unguarded = {"llvmlite.binding", "scipy.optimize._optimize"}, []

        def watch(event, args):
            if event == "import" and os.getpid() == parent and threading.current_thread() is user:
                if not no_fork._is_owned():
                    unguarded.append(args[0])
                if args[0] in stops:
                    stops.remove(args[0])
                    paused.put(True)
                    forking.acquire()

        def use():
            try:
                first_uses()
                print("done")
            finally:
                paused.put(False)

        user, children = threading.Thread(target=use), []
        sys.addaudithook(watch)
        user.start()
        while paused.get():
            if not (child := os.fork()):
                faulthandler.dump_traceback_later(200, exit=True)
                first_uses()
                os._exit(0)
            children.append(child)
        assert not any(os.waitpid(child, 0)[1] for child in children)
        print(len(children), unguarded)
    """
    process = start(FIRST_USES + textwrap.dedent(code), os.environ["CHAINPROB_CACHE_DIR"])
    assert finish(process).splitlines() == ["done", "2 []"]


def test_no_function_imports_what_is_not_loaded_yet(tmp_path):
    late = {
        ast.unparse(node)
        for path in Path(chainprob.__file__).parent.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    code = "\n".join(["before = set(sys.modules)", *late, "print(set(sys.modules) - before)"])
    assert finish(start(code, tmp_path)) == "set()", "use chainprob.kernels.imported"


@pytest.mark.exhaustive
def test_sums_and_draws_do_not_depend_on_the_number_of_threads(tmp_path):
    code = """
        import chainer, hashlib
        loc = chainer.Variable(np.array(0.1))
        x = np.random.default_rng(0).normal(size=10**6)
        chainer.functions.sum(D.Normal(loc, 1).log_prob(x)).backward()
        print(float(loc.grad).hex())
        for d in D.Normal(loc, 1), D.Gamma(loc, 1), D.Poisson(300 * loc):
            for size in 30_000, 10**6:
                draws = d.sample(size, np.random.default_rng(0))
                print(hashlib.sha256(draws.array).hexdigest())
    """
    assert len({finish(start(code, tmp_path, CHAINPROB_NUM_THREADS=n)) for n in "13"}) == 1


def test_llvm_is_never_entered_while_a_fork_could_begin(tmp_path):
    code = """
        from llvmlite.binding import ffi
        from chainprob.kernels._fork import no_fork

        guarded = set()
        ffi.register_lock_callback(lambda: guarded.add(no_fork._is_owned()), lambda: None)
        score()
        print(guarded)
    """
    assert finish(start(code, tmp_path)) == "{True}"
