"""The bound on the disk cache."""

import os

import pytest

from chainprob.kernels._llvm import cache_folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINPROB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache_folder, "_MAX_BYTES", 10_500)
    return cache_folder.cache_root()


def store(folder, number):
    """An entry of 1,000 bytes, last used at the time ``number``."""
    name = cache_folder.entry_name(str(number))
    assert cache_folder.cached_code(name, lambda: bytes(968)) == bytes(968)
    os.utime(path := folder / f"{name}.o", (number, number))
    return path


def test_the_oldest_entries_go_first(folder):
    paths = []
    for number in range(40):
        paths.append(store(folder, number))
        kept = sorted(folder.iterdir(), key=paths.index)
        assert kept == paths[-len(kept) :]
        assert min(len(paths), 9) <= len(kept) <= 10


def test_an_entry_in_use_is_not_old(folder):
    first = store(folder, 0)
    for number in range(1, 30):
        cache_folder.cached_code(first.stem, lambda: pytest.fail("it was deleted"))
        store(folder, number)


def test_folders_of_earlier_releases_go_and_other_files_stay(folder):
    old, other = folder / cache_folder.entry_name("old"), folder / "notes.txt"
    old.mkdir()
    for path in old / "loop.nbc", other:
        path.write_bytes(bytes(20_000))
    os.utime(old, (0, 0))
    assert set(folder.iterdir()) == {old, other}
    new = store(folder, 1)
    assert set(folder.iterdir()) == {new, other}
