"""Run the GPU tests and then the GPU benchmark against a deadline, and write a report.

It uses the installed chainprob and no network. Each stage is a process that records results as it
gets them, so the report holds all that was done if one crashes or is stopped. The exit status is 0
if nothing failed or was left out, 1 otherwise, and 2 if there is no usable GPU.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The shares of the time by which each stage must end. What one leaves goes to the next.
PROBE_ENDS, TESTS_END, BENCHMARK_ENDS = 0.15, 0.55, 0.98
STALLED = 75  # seconds for one workload
BYTES_PER_WORKER = 1.5e9
# torch.compile is slow to compile, so it has a pass of its own, and the last.
PASSES = ["PyTorch", "JAX"], ["torch.compile"]
PACKAGES = "chainprob numpy scipy llvmlite torch jax numpyro pyro-ppl pytest".split()
SHOWN_FAILURES = 30


# In the child processes


def record(kind, **fields):
    with open(os.environ["CHAINPROB_REPORT_RECORDS"], "a") as file:
        print(json.dumps({"kind": kind, **fields}), file=file)


def open_device():
    import chainprob  # noqa: F401, I001 (first, because it makes Chainer importable)
    import chainer

    chainer.backends.cuda.check_cuda_available()
    is_double = hasattr(chainer.backends.cuda.cupy, "IS_DOUBLE")
    device = chainer.get_device("@cupy:1" if is_double else "@cupy:0")
    device.use()
    return device


def probe():
    try:
        device = open_device()
        card = device.xp.cuda.runtime.getDeviceProperties(device.device.id)
        device.xp.zeros(1).get()
    except Exception as error:
        record("no card", reason=f"{type(error).__name__}: {error}")
        return
    versions = [f"Python {platform.python_version()}", f"CuPy {device.xp.__version__}"]
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    memory = card["totalGlobalMem"]
    record("card", name=card["name"].decode(), memory=memory, versions=", ".join(versions))


def test(*arguments):
    import pytest

    sys.exit(pytest.main(["-p", Path(__file__).stem, *arguments]))


def pytest_collection_modifyitems(items):
    """The quick tests reach every layer, so they go first. This runs after conftest's hook."""
    items.sort(key=lambda item: item.get_closest_marker("exhaustive") is not None)


def pytest_collection_finish(session):
    record("collected", count=len(session.items))


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        detail = report.longreprtext[-2000:] if report.failed else ""
        record("test", name=report.nodeid, outcome=report.outcome, detail=detail)


def pytest_collectreport(report):
    if report.failed:
        record("uncollected", name=report.nodeid, reason=report.longreprtext.splitlines()[-1])


def benchmark(scale, *only):
    """Time each workload that has not been begun, by this process or one that died."""
    device = open_device()
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import measuring
    from contenders import CONTENDERS
    from workloads import WORKLOADS

    measuring.ROUNDS = 3
    workloads = [w for w in WORKLOADS if not only or w.key in only]
    jobs = [(w, PASSES[0]) for w in workloads]
    jobs += [(w, PASSES[1]) for w in workloads if w.compiles and "torch" in w.models]
    record("planned", jobs=[[w.title, peers] for w, peers in jobs])
    begun = len(read(Path(os.environ["CHAINPROB_REPORT_RECORDS"]))["begun"])
    for workload, peers in jobs[begun:]:
        record("begun", title=workload.title, peers=peers)
        inputs, steps, faults = workload.inputs_on(device, int(scale)), {}, {}
        for name in "chainprob", *peers:
            try:
                if step := CONTENDERS[name].step_for(workload, inputs, device):
                    pair = {"chainprob": steps.get("chainprob", step), name: step}
                    measuring.check_agreement(workload, pair)
                    steps[name] = step
            except (Exception, SystemExit) as error:
                faults[name] = f"{type(error).__name__}: {error}"[:300]
                if name == "chainprob":
                    break
        times = measuring.milliseconds(steps)
        record("timed", title=workload.title, peers=peers, times=times, faults=faults)
        steps.clear()
        measuring.release_memory(device)
    record("finished")


# In the first process, which imports nothing that could hang or fail


def read(path):
    found = collections.defaultdict(list)
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):  # a line that a kill cut short
            entry = json.loads(line)
            found[entry["kind"]].append(entry)
    return found


class Run:
    def __init__(self, args):
        self.args, self.started, self.took = args, time.monotonic(), {}
        args.out.mkdir(parents=True, exist_ok=True)
        self.records = args.out / "records.jsonl"
        for name in "records.jsonl", "probe.log", "test.log", "benchmark.log":
            (args.out / name).write_text("")
        paths = [str(ROOT / "tools"), os.environ.get("PYTHONPATH", "")]
        self.environment = os.environ | {"CHAINPROB_REPORT_RECORDS": str(self.records)}
        if args.stand_in:
            paths.append(str(ROOT / "tests" / "support" / "device_double"))
            kernels = ROOT / "build" / "test-cache" / "cuda"
            kernels.mkdir(parents=True, exist_ok=True)
            self.environment |= {"CHAINPROB_TEST_DOUBLE": "1"}
            self.environment.setdefault("CHAINPROB_TEST_CUDA_DIR", str(kernels))
        paths = [os.path.abspath(p) for path in paths for p in path.split(os.pathsep) if p]
        self.environment["PYTHONPATH"] = os.pathsep.join(paths)

    def left(self, share):
        return self.started + 60 * self.args.minutes * share - time.monotonic()

    def stage(self, name, arguments, share, stalled=float("inf"), **environment):
        """Run one of this file's functions until it ends, stalls or uses up its share."""
        print(f"{name}: up to {max(0, self.left(share)):.0f} s", flush=True)
        began = time.monotonic()
        self.records.touch()
        with (self.args.out / f"{name}.log").open("a") as log:
            child = subprocess.Popen(
                [sys.executable, "-u", Path(__file__).resolve(), "--stage", name, *arguments],
                cwd=ROOT,
                env=self.environment | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while child.poll() is None and self.left(share) > 0:
                if time.time() - self.records.stat().st_mtime > stalled:
                    break
                time.sleep(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)
            self.took[name] = self.took.get(name, 0) + time.monotonic() - began
        self.write()  # in case this process is killed later

    def all_stages(self):
        self.stage("probe", [], PROBE_ENDS)
        if not (cards := read(self.records)["card"]):
            return
        cores = len(os.sched_getaffinity(0))
        workers = self.args.workers or max(1, min(cores, cards[0]["memory"] // BYTES_PER_WORKER))
        chosen = ["-k", "double", "-m", "not nvrtc"] if self.args.stand_in else ["-m", "gpu"]
        options = "--dist=load --maxschedchunk=8 --continue-on-collection-errors --tb=short -q"
        arguments = [*chosen, f"-n{workers:.0f}", *options.split(), *self.args.tests]
        self.stage("test", arguments, TESTS_END, CHAINPROB_NUM_THREADS="1", OMP_NUM_THREADS="1")
        arguments, begun = [str(int(self.args.stand_in)), *self.args.only], -1
        while self.left(BENCHMARK_ENDS) > 0:
            found = read(self.records)
            if found["finished"] or len(found["begun"]) == begun:
                break
            begun = len(found["begun"])
            self.stage("benchmark", arguments, BENCHMARK_ENDS, STALLED)

    def write(self):
        """Write the report, and return the exit status and the summary."""
        found = read(self.records)
        if found["card"]:
            card = found["card"][0]
            tests, tests_ok = tests_section(found)
            times, times_ok = benchmark_section(found)
            took = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in self.took.items())
            status = int(not (tests_ok and times_ok))
            summary = f"{card['name']}: {tests[0]} {times[0]}"
            lines = [f"# chainprob on {card['name']}", "", time.strftime("%Y-%m-%d. ") + took + "."]
            lines += [f"{card['memory'] / 2**30:.0f} GiB. {card['versions']}."]
            lines += ["", "## Tests", "", *tests, "", "## Benchmark", "", *times]
        else:
            reasons = [entry["reason"] for entry in found["no card"]]
            reason = reasons[0] if reasons else "looking for one crashed or ran out of time."
            status, summary = 2, f"There is no usable GPU, so nothing was run: {reason}"
            lines = ["# chainprob: no GPU", "", summary]
        (self.args.out / "report.md").write_text("\n".join(lines) + "\n")
        return status, summary


def tests_section(found):
    outcomes = {}
    for entry in found["test"]:
        if outcomes.get(entry["name"], {}).get("outcome") != "failed":
            outcomes[entry["name"]] = entry
    count = collections.Counter(entry["outcome"] for entry in outcomes.values())
    total = max((entry["count"] for entry in found["collected"]), default=0)
    unread = {entry["name"]: entry["reason"] for entry in found["uncollected"]}
    lines = [f"Of {total} tests, {count['passed']} passed, {count['failed']} failed, "]
    lines[0] += f"{count['skipped']} were skipped and {total - len(outcomes)} were not reached."
    if not found["collected"]:
        lines = ["No test was collected: see test.log."]
    if unread:
        lines[0] += f" {len(unread)} files could not be imported."
        lines += ["", *(f"- {name}: {reason}" for name, reason in unread.items())]
    failures = [entry for entry in outcomes.values() if entry["outcome"] == "failed"]
    for entry in failures[:SHOWN_FAILURES]:
        lines += ["", f"### {entry['name']}", "", "```", entry["detail"], "```"]
    if failures[SHOWN_FAILURES:]:
        lines += ["", "The other failures are in records.jsonl."]
    return lines, count["passed"] > 0 and len(outcomes) == total and not (failures or unread)


def benchmark_section(found):
    if not found["planned"]:
        return ["The benchmark did not start: see benchmark.log."], False
    jobs, names = found["planned"][0]["jobs"], ["chainprob", *(n for p in PASSES for n in p)]
    timed = {(entry["title"], *entry["peers"]): entry for entry in found["timed"]}
    begun = {(entry["title"], *entry["peers"]) for entry in found["begun"]}
    cells, notes, ratios = collections.defaultdict(dict), [], collections.defaultdict(list)
    for title, peers in jobs:
        if (entry := timed.get((title, *peers))) is None:
            word = "stopped" if (title, *peers) in begun else "not reached"
            cells[title] = dict.fromkeys(["chainprob", *peers], word) | cells[title]
            continue
        times = entry["times"]
        shown = {name: f"{ms:.3g}" for name, ms in times.items()}
        cells[title] = shown | dict.fromkeys(entry["faults"], "failed") | cells[title]
        ratios[title] += [times[name] / times["chainprob"] for name in peers if name in times]
        notes += [f"- {name} on {title}: {fault}" for name, fault in entry["faults"].items()]
    ours = sum("chainprob" in e["times"] for e in timed.values() if e["peers"] == PASSES[0])
    lines = [f"{ours} of {len(cells)} workloads were timed, with {len(notes)} failures."]
    lines += ["", "Value and gradients, in ms. A ratio below 1 is a loss.", ""]
    lines += [f"| Workload | {' | '.join(names)} | vs fastest |", "| --- " * (len(names) + 2) + "|"]
    for title, row in cells.items():
        ratio = f"{min(ratios[title]):.2f}" if ratios[title] else "n/a"
        lines.append(f"| {title} | {' | '.join(row.get(n, 'n/a') for n in names)} | {ratio} |")
    # A peer that is not installed, or that time did not allow, is no fault of chainprob's.
    disagrees = any("SystemExit" in note for note in notes)
    return [*lines, "", *notes], ours == len(cells) > 0 and not disagrees


def main():
    if sys.argv[1:2] == ["--stage"]:
        {"probe": probe, "test": test, "benchmark": benchmark}[sys.argv[2]](*sys.argv[3:])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report", help="a folder")
    parser.add_argument("--minutes", type=float, default=9, help="the deadline (default 9)")
    parser.add_argument("--workers", type=int, help="test processes (default: one for each core)")
    parser.add_argument("--tests", nargs="+", default=[], metavar="FILE", help="only these tests")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--stand-in", action="store_true", help="rehearse without a GPU")
    args = parser.parse_args()
    args.out = args.out.resolve()

    run = Run(args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run.all_stages()
    status, summary = run.write()
    print(summary, f"Wrote {args.out / 'report.md'}", sep="\n")
    sys.exit(status)


if __name__ == "__main__":
    main()
