"""Each repaired part of Chainer gives the right answer."""

import inspect

import chainer
import chainer.functions as F
import chainer.testing
import numpy as np
import pytest
from chainer.testing import doctest_helper


def test_as_strided_sums_the_gradients_of_overlapping_windows():
    x = chainer.Variable(np.arange(5, dtype=np.float32))
    windows = F.as_strided(x, (3, 3), (1, 1), 0)
    F.sum(windows * 2).backward()
    np.testing.assert_array_equal(x.grad, [2, 4, 6, 4, 2])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "bilinear", "align_corners": True}, [0, 4, 8, 12]),
        ({"mode": "bilinear", "align_corners": False}, [0, 3, 9, 12]),
        ({"mode": "nearest"}, [0, 0, 12, 12]),
    ],
)
def test_resize_images(options, expected):
    x = chainer.Variable(np.array([[[[0, 12]]]], dtype=np.float32))
    y = F.resize_images(x, (1, 4), **options)
    F.sum(y).backward()
    np.testing.assert_allclose(y.array.ravel(), expected)
    np.testing.assert_allclose(x.grad.ravel(), [2, 2])


def test_chainers_categorical_log_prob():
    distribution = chainer.distributions.Categorical(np.array([[0.1, 0.9], [0.7, 0.3]]))
    np.testing.assert_allclose(distribution.log_prob(np.array([1, 0])).array, np.log([0.9, 0.7]))


@pytest.mark.parametrize(
    ("requirements", "met"),
    [
        (["numpy>=1.10"], True),
        (["numpy<1.10"], False),
        (["numpy", "not-an-installed-package"], False),
        (["not-an-installed-package; python_version < '3'"], True),
    ],
)
def test_requirement_helpers(requirements, met):
    def skips(decorator):
        return getattr(decorator(lambda: None), "__unittest_skip__", False)

    assert skips(chainer.testing.with_requires(*requirements)) is not met
    assert skips(chainer.testing.without_requires(*requirements)) is met
    assert doctest_helper.skipif_requires_satisfied(*requirements) is met


@pytest.fixture
def hdf5_file(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "state.h5", "w") as file:
        yield file


@pytest.mark.parametrize("text", ["abc", "", "größe"])
def test_hdf5_text_loads_as_text(hdf5_file, text):
    hdf5_file["key"] = text
    assert chainer.serializers.HDF5Deserializer(hdf5_file)("key", "default") == text


def test_hdf5_round_trip(hdf5_file):
    save = chainer.serializers.HDF5Serializer(hdf5_file)
    load = chainer.serializers.HDF5Deserializer(hdf5_file)
    assert save("text", "größe") == "größe"
    save("count", 3)
    save("weights", np.arange(3.0))
    assert load("text", "") == "größe"
    assert load("count", 0) == 3
    np.testing.assert_array_equal(load("weights", np.zeros(3)), [0, 1, 2])


def test_hdf5_missing_text_follows_strict(hdf5_file):
    assert chainer.serializers.HDF5Deserializer(hdf5_file, strict=False)("key", "kept") == "kept"
    with pytest.raises(KeyError):
        chainer.serializers.HDF5Deserializer(hdf5_file)("key", "kept")


def test_a_trainer_with_a_log_resumes_from_an_hdf5_snapshot(tmp_path):
    pytest.importorskip("h5py")

    def make_trainer():
        model = chainer.links.Classifier(chainer.links.Linear(2, 2))
        model.predictor.add_persistent("nothing", None)
        data = [(np.float32([1, i]), np.int32(i)) for i in range(2)]
        updater = chainer.training.StandardUpdater(
            chainer.iterators.SerialIterator(data, 2), chainer.optimizers.Adam().setup(model)
        )
        trainer = chainer.training.Trainer(updater, (2, "epoch"), tmp_path)
        trainer.extend(log := chainer.training.extensions.LogReport())
        trainer.extend(chainer.training.extensions.snapshot(savefun=chainer.serializers.save_hdf5))
        return trainer, model.predictor, log

    (trainer, layer, log), (resumed, new_layer, new_log) = make_trainer(), make_trainer()
    trainer.run()
    chainer.serializers.load_hdf5(tmp_path / "snapshot_iter_2", resumed)
    assert new_log.log == log.log
    assert (len(log.log), resumed.updater.iteration, new_layer.nothing) == (2, 2, None)
    np.testing.assert_array_equal(new_layer.W.array, layer.W.array)


def test_repaired_modules_keep_the_real_numpy_and_their_source():
    module = chainer.distributions.categorical
    assert module.numpy is np
    assert type(module.__loader__) is type(chainer.__loader__)
    assert module.__spec__.loader is module.__loader__
    assert "meshgrid" in inspect.getsource(module.Categorical.log_prob)
