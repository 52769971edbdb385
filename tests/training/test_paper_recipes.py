"""The cost and the settings of the recipes that reproduce RRM and SGTR."""

import numpy as np
import pytest
import torch
import untrained
from torch.overrides import TorchFunctionMode

import relscene
from relscene.models.backbones.detr import Detr
from relscene.training.recipe_loader import read_recipe
from relscene.training.trainer import Trainer

# Functions that return a tensor's values, or a shape that depends on them.
READ_FUNCTIONS = {"cpu", "numpy", "item", "tolist", "nonzero", "unique", "masked_select", "equal"}
READ_FUNCTIONS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "argwhere"}


class HostSyncRecorder(TorchFunctionMode):
    """Records the calls that would block on a GPU. Only the results of ``cpu`` are host tensors."""

    def __init__(self):
        super().__init__()
        self.function_names, self._host_tensors = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        result = function(*args, **kwargs)
        if name in READ_FUNCTIONS:
            is_sync = not any(self._shares_storage(args[0], x) for x in self._host_tensors)
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            has_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
            is_sync = has_mask or list in map(type, indices)
        else:
            has_device = any(isinstance(x, torch.device) for x in (*args, *kwargs.values()))
            # Storage that NumPy owns is not resizable, and is on the host.
            is_from_numpy = name == "to" and not args[0].untyped_storage().resizable()
            is_upload = has_device and (is_from_numpy or name in ("tensor", "as_tensor"))
            is_sync = (is_upload and "non_blocking" not in kwargs) or name == "new_tensor"
        if is_sync:
            self.function_names.append(name)
        if name == "cpu":
            self._host_tensors.append(result)
        return result

    @staticmethod
    def _shares_storage(first, second):
        return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def test_recorder_counts_reads_masks_and_blocking_uploads():
    values = torch.ones(2)
    with HostSyncRecorder() as recorder:
        (values + 1).cpu()[:1].tolist()
        bool(values[values > 0].sum())
        values.to(values.device)
        torch.from_numpy(np.ones(2)).to(values.device).to(values.device, non_blocking=True)
    assert recorder.function_names == ["cpu", "__getitem__", "__bool__", "to"]


def test_rrm_step_is_batched_and_has_at_most_ten_host_syncs(blocks, tmp_path, monkeypatch):
    recorder, batch_sizes = HostSyncRecorder(), []
    take_step, run_trunk = Trainer._take_step, Detr.forward

    def record_step(*arguments):
        with recorder:
            return take_step(*arguments)

    def record_batch_size(trunk, pixels, sizes):
        batch_sizes.append(len(pixels))
        return run_trunk(trunk, pixels, sizes)

    monkeypatch.setattr(Trainer, "_take_step", record_step)
    monkeypatch.setattr(Detr, "forward", record_batch_size)
    settings = {"model": untrained.one_stage(untrained.RRM | {"refine_layers": 2})}
    settings |= {"triplets.steps": 1, "short_sides": [64], "calibration_image_count": 0}
    settings["validation_fraction"] = 0
    options = {"recipe": "rrm-vg150", "settings": settings, "runtime": "torch"}
    relscene.train(blocks / "train.jsonl", tmp_path, **options)
    assert batch_sizes == [4, 4]
    assert recorder.function_names.count("cpu") == 2  # one transfer of costs per micro-batch
    assert len(recorder.function_names) <= 10, recorder.function_names


@pytest.mark.parametrize("name", ["rrm-vg150", "sgtr-vg150", "sgtr-open-images"])
def test_paper_recipe_validates_and_keeps_duplicate_true_boxes(name):
    recipe = read_recipe(name)
    assert (recipe.validation.split, recipe.merge_iou) == ("val", 0)
