"""The training loop: resuming, non-finite steps, validation and disk errors."""

import errno
import math
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training.toy import ToyModel

from relscene.checkpoints.format import read_checkpoint
from relscene.errors import ModelError
from relscene.models.trainable import StageConfig
from relscene.training.metric_logger import read_log
from relscene.training.optimization import ParameterUpdater

PHOTOS_ONLY = {"boxes.epochs": 0, "validation": None}
STOCHASTIC = {"model.dropout": 0.2, "view_count": 0, "boxes.epochs": 1, "photos.epochs": 3}


def interrupt_at(call_index):
    def scale_loss(index):
        if index == call_index:
            raise KeyboardInterrupt
        return 1

    return scale_loss


def read_tensors(path):
    return read_checkpoint(path).tensors


def count_training_calls():
    return sum(is_training for _, is_training, *_ in ToyModel.calls)


@pytest.mark.parametrize(
    "stage",
    [
        {"ema_decay": 0.9, "micro_batch_count": 2},
        {"optimizer": "sgd", "plateau": 1, "validation_sign": -1, "lr_milestones": [0.8]},
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(train_toy, tmp_path, stage):
    settings = STOCHASTIC | {"photos": stage}
    expected_path, _ = train_toy("uninterrupted", settings)
    call_count = count_training_calls()
    with pytest.raises(KeyboardInterrupt):
        train_toy("resumed", settings, scale_loss=interrupt_at(9))
    path, _ = train_toy("resumed", settings)
    assert count_training_calls() == call_count - 4 - (8 if "ema_decay" in stage else 9)
    for name in ("model.safetensors", "last.safetensors", "best.safetensors"):
        assert path.with_name(name).read_bytes() == expected_path.with_name(name).read_bytes()
    logs = [[(r["rate"], r["losses"]) for r in read_log(p.parent)] for p in (path, expected_path)]
    assert logs[0] == logs[1]


def test_a_changed_setting_restarts_only_the_stages_that_depend_on_it(train_toy):
    with pytest.raises(KeyboardInterrupt):
        train_toy(scale_loss=interrupt_at(6))
    train_toy(settings={"photos.learning_rate": 0.2})
    assert {name for name, *_ in ToyModel.calls} == {"photos"} and count_training_calls() == 16


def test_worker_processes_do_not_change_the_result(train_toy):
    paths = [train_toy(str(n), STOCHASTIC | {"worker_count": n}).path for n in (0, 2)]
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_full_disk_keeps_the_previous_state(train_toy, monkeypatch):
    save, thread_names = torch.save, []

    def save_until_full(state, file):
        thread_names.append(threading.current_thread().name)
        if len(thread_names) > 3:
            file.write(b"partial")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="progress"):
        patch.setattr(torch, "save", save_until_full)
        train_toy(settings=PHOTOS_ONLY)
    assert threading.main_thread().name not in thread_names
    train_toy(settings=PHOTOS_ONLY)
    assert count_training_calls() == 16 - 3


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "rmsprop"])
def test_a_step_with_a_non_finite_loss_changes_nothing(train_toy, optimizer):
    settings = PHOTOS_ONLY | {"photos.optimizer": optimizer, "photos.steps": 3}
    path, _ = train_toy(settings=settings, scale_loss=lambda index: [math.nan, 1, math.inf][index])
    assert read_tensors(path)["norm.num_batches_tracked"] == 1
    assert [bool(row["losses"]) for row in read_log(path.parent)] == [False, True, False]


def test_ten_non_finite_steps_stop_the_run_and_it_can_resume(train_toy, tmp_path):
    with pytest.raises(ModelError, match=r"predicates loss is not finite, last on .*\d\.png"):
        train_toy(settings=PHOTOS_ONLY, scale_loss=lambda index: 1 if index < 3 else math.nan)
    assert read_tensors(tmp_path / "run/last.safetensors")["norm.num_batches_tracked"] == 3
    train_toy(settings=PHOTOS_ONLY)
    assert count_training_calls() == 16 - 3


def test_weights_that_overflow_float16_are_never_stored(train_toy, tmp_path):
    with pytest.raises(ModelError, match="not finite in float16"):
        train_toy(settings=PHOTOS_ONLY | {"photos.learning_rate": 1e7})
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_early_stopping_ends_with_the_best_epoch(train_toy):
    stage = {"epochs": 20, "patience": 2, "plateau": 1, "validation_sign": -1, "lr_milestones": []}
    path, _ = train_toy(settings={"boxes.epochs": 0, "photos": stage})
    rates = [row["rate"] for row in read_log(path.parent) if "held_out" in row]
    assert rates == pytest.approx([0.3, 0.3, 0.03])
    final, best, last = (
        read_tensors(path.with_stem(name))["head.1.weight"] for name in ("model", "best", "last")
    )
    assert np.array_equal(final, best) and not np.array_equal(final, last)


def test_the_ema_averages_the_weights_of_recent_steps(train_toy):
    def train_weights(step_count, **stage):
        stage |= {"steps": step_count, "lr_milestones": []}
        path, _ = train_toy(f"{step_count}-{len(stage)}", PHOTOS_ONLY | {"photos": stage})
        return read_tensors(path)["head.1.weight"].astype(float)

    expected = 0.1 * train_weights(2, ema_decay=0.1) + 0.9 * train_weights(3)
    assert train_weights(3, ema_decay=0.1) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_update_reads_no_value_from_the_device(optimizer):
    model = torch.nn.BatchNorm1d(2)
    stage = StageConfig(batch_size=2, learning_rate=0.1, optimizer=optimizer, ema_decay=0.9)
    updater = ParameterUpdater(model, stage, step_count=2)
    model(torch.eye(2)).sum().backward()
    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **kwargs or {})

    with Recorder():
        updater.apply_gradients(0)
    assert operations and torch.ops.aten._local_scalar_dense.default not in operations


def test_bf16_learns_the_task(train_toy):
    assert train_toy(precision="bf16").card.scores["R@20"] == 100
