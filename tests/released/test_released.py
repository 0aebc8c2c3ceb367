"""Every release's public names still take their arguments, and what it saved still opens whole.

Each folder here was written by tools/pin_release.py, at the commit that it is named after.
"""

import inspect
import io
import json
import pickle
import pickletools
import pkgutil
import sys
from pathlib import Path

import chainer
import numpy as np
import pytest

import chainprob

from support import specimens
from support.readings import read
from support.surface import arguments_of, public_objects

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))
SAVED = {
    f"{release.name} {name}": entry
    for release in RELEASES
    for name, entry in pickle.loads((release / "objects.pkl").read_bytes()).items()
}
RTOL = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-9}


def breaks(old, new):
    """Why a call that suited the arguments ``old`` could fail or differ under ``new``."""
    if new is None:
        return ["it can no longer be called"]
    faults, places = [], {name: index for index, (name, _, _) in enumerate(new)}
    matched = set()
    for index, (name, kind, default) in enumerate(old):
        now = places.get(name, len(new)) if kind == "KEYWORD_ONLY" else index
        if kind.startswith("VAR"):
            now = next((i for i, argument in enumerate(new) if argument[1] == kind), len(new))
        if now >= len(new):
            faults.append(f"{name} is gone")
            continue
        matched.add(now)
        new_name, new_kind, new_default = new[now]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            faults.append(f"{name} is now {new_kind}")
        if new_name != name and kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"):
            faults.append(f"{name} has been renamed or moved")
        if default is not None and new_default != default:
            faults.append(f"the default of {name} is no longer {default}")
    for index, (name, kind, default) in enumerate(new):
        if index not in matched and default is None and not kind.startswith("VAR"):
            faults.append(f"{name} is new, and has no default")
    return faults


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_takes_its_arguments(release):
    faults, exported = [], dict(public_objects())
    for name, old in json.loads((release / "names.json").read_text()).items():
        owner, _, member = name.rpartition(".")
        is_member = inspect.isclass(exported.get(owner)) and hasattr(exported[owner], member)
        if name not in exported and not is_member:
            faults.append(f"{name} is gone")
        elif old is not None:
            new = arguments_of(pkgutil.resolve_name(name))
            faults += [f"{name}: {fault}" for fault in breaks(old, new)]
    assert not faults


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda x, b=1, *, c=2: 0, "a has been renamed or moved"),
        (lambda a, *, b=1, c=2: 0, "b is now KEYWORD_ONLY"),
        (lambda a, b=3, *, c=2: 0, "the default of b is no longer 1"),
        (lambda a, b=1, *, c=2, d: 0, "d is new, and has no default"),
    ],
)
def test_a_change_of_arguments_is_noticed(new, fault):
    old = arguments_of(lambda a, b=1, *, c=2: 0)
    assert breaks(old, arguments_of(new)) == [fault] * bool(fault)


def check_same(found, expected, what):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), what
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            check_same(*pair, what)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
        # Gradients are stored in float64, whatever they were computed in.
        single = what.startswith("gradients") and (expected == expected.astype("f")).all()
        rtol = RTOL.get("float32" if single else expected.dtype.name, 0)
        np.testing.assert_allclose(found, expected, rtol, rtol / 100, err_msg=what)
    else:
        assert found == expected, what


def check_readings(it, entry):
    assert entry["readings"]
    for expression, expected in entry["readings"].items():
        check_same(read(expression, it, entry["x"]), expected, expression)


@pytest.mark.parametrize("name", SAVED)
def test_a_pickle_opens_whole(name):
    entry = SAVED[name]
    if entry.get("python", sys.version_info[:2]) != sys.version_info[:2]:
        pytest.skip("bytecode opens only under the Python that saved it")
    check_readings(pickle.loads(entry["pickle"]), entry)


@pytest.mark.parametrize("name", [name for name in SAVED if "snapshot" in SAVED[name]])
def test_a_snapshot_loads_into_a_new_link(name):
    link = specimens.LINKS[name.partition(": ")[2]]()
    chainer.serializers.load_npz(io.BytesIO(SAVED[name]["snapshot"]), link)
    check_readings(link, SAVED[name])


def test_the_first_release_pinned_every_public_class_that_can_be_saved():
    words = {
        argument
        for entry in SAVED.values()
        for _, argument, _ in pickletools.genops(entry["pickle"])
        if isinstance(argument, str)
    }
    kinds = chainprob.Distribution, chainprob.transforms.Transform, chainer.Link
    released = json.loads((RELEASES[0] / "names.json").read_text())
    classes = {
        value.__name__
        for name, value in public_objects()
        if name in released and inspect.isclass(value) and issubclass(value, kinds)
    }
    assert classes - words <= {"Distribution", "ElementwiseDistribution", "Transform"}
