"""Snapshots of a model and its optimizer that survive a kill, and refuse the wrong run."""

import io
import json
import os
from pathlib import Path

import chainer
import numpy as np
from chainer import serializers


class SnapshotError(Exception):
    """A run cannot be resumed from this file."""


def state_of(optimizer: chainer.Optimizer) -> dict[str, np.ndarray]:
    serializer = serializers.DictionarySerializer()
    serializer["model"].save(optimizer.target)
    serializer["optimizer"].save(optimizer)
    return serializer.target


def save(path: Path, optimizer: chainer.Optimizer, settings: dict) -> None:
    """Replace ``path`` in one step, so that it always holds a whole snapshot."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.savez(file, settings=json.dumps(settings), **state_of(optimizer))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path: Path, optimizer: chainer.Optimizer, settings: dict, comm=None) -> None:
    """Restore a run that had the same ``settings``. With ``comm``, only rank 0 needs the file."""
    try:
        content = path.read_bytes() if comm is None or comm.rank == 0 else None
    except OSError as error:
        content = error
    # Every rank gets the error too. One that went on alone would wait for the others for ever.
    content = comm.bcast_obj(content) if comm else content
    if isinstance(content, OSError):
        raise SnapshotError(f"cannot read {path}: {content.strerror}")
    try:
        state = dict(np.lib.npyio.NpzFile(io.BytesIO(content)))
        saved = json.loads(str(state["settings"]))
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise SnapshotError(f"{path} is damaged, or is not a snapshot: {error}") from None
    for name, value in settings.items():
        if saved.get(name) != value:
            raise SnapshotError(f"{path} is of a run with {name} {saved.get(name)}, not {value}")
    for name, array in sorted(state_of(optimizer).items()):
        found, shape = state[name].shape if name in state else "missing", np.shape(array)
        if found != shape:
            raise SnapshotError(f"{path} is of another model: {name} is {found}, not {shape}")
    serializers.NpzDeserializer(state, "model/").load(optimizer.target)
    try:
        serializers.NpzDeserializer(state, "optimizer/").load(optimizer)
    except KeyError as error:
        raise SnapshotError(f"{path} is of another optimizer: it lacks {error}") from None
