"""The parameter update of one stage. With a fused optimizer it never waits for the device."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from relscene.models.trainable import StageConfig

_WARMUP_FRACTION = 0.05


class ParameterUpdater:
    """Gradient clipping, the optimizer, its learning rate schedule and the optional EMA."""

    def __init__(self, model: nn.Module, stage: StageConfig, step_count: int) -> None:
        self._stage, self._step_count = stage, step_count
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.plateau_count = 0  # each plateau multiplies the learning rate by lr_gamma
        self._optimizer = _build_optimizer(self.parameters, stage)
        self.averages = {
            name: parameter.detach().clone()
            for name, parameter in self.parameters.items()
            if stage.ema_decay
        }
        # A skipped step must also undo what its forward passes did to the batch norms.
        self.statistics = [
            buffer
            for module in model.modules()
            if module.training and isinstance(module, nn.modules.batchnorm._BatchNorm)
            for buffer in module.buffers()
        ]
        self._previous_statistics = [buffer.clone() for buffer in self.statistics]

    def get_lr_factor(self, step: int) -> float:
        """Return the multiplier of ``learning_rate`` at a zero-based step."""
        stage, progress = self._stage, min((step + 0.5) / self._step_count, 1)
        if stage.lr_milestones is None:
            factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        else:
            factor = stage.lr_gamma ** sum(progress >= each for each in stage.lr_milestones)
        return factor * stage.lr_gamma**self.plateau_count

    @torch.no_grad()
    def apply_gradients(self, step: int) -> Tensor:
        """Take the zero-based ``step`` unless a gradient is not finite; return whether skipped."""
        optimizer, parameters = self._optimizer, list(self.parameters.values())
        is_skipped = ~nn.utils.clip_grad_norm_(parameters, self._stage.max_grad_norm).isfinite()
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self.get_lr_factor(step)
        if optimizer.defaults.get("fused"):
            # The protocol of GradScaler: fused kernels read ``found_inf`` on the device.
            vars(optimizer).update(grad_scale=None, found_inf=is_skipped.float())
        elif is_skipped:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        for buffer, previous in zip(self.statistics, self._previous_statistics, strict=True):
            buffer.copy_(previous.copy_(torch.where(is_skipped, previous, buffer)))
        if self._stage.ema_decay:
            decay = min(self._stage.ema_decay, (step + 1) / (step + 10))
            get_ema_multi_avg_fn(decay)(list(self.averages.values()), parameters, step)
        return is_skipped

    def swap_averages(self) -> None:
        """Exchange the parameters' values with their moving averages."""
        for name, average in self.averages.items():
            parameter = self.parameters[name].detach()
            values = parameter.clone()
            parameter.copy_(average)
            average.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "averages": self.averages,
            "plateau_count": self.plateau_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state. The model's weights must have been restored first."""
        self._optimizer.load_state_dict(state["optimizer"])
        self.plateau_count = state["plateau_count"]
        for name, average in self.averages.items():
            average.copy_(state["averages"][name])
        for buffer, previous in zip(self.statistics, self._previous_statistics, strict=True):
            previous.copy_(buffer)


def _build_optimizer(
    parameters: dict[str, nn.Parameter], stage: StageConfig
) -> torch.optim.Optimizer:
    members = defaultdict(list)
    for name, parameter in parameters.items():
        learning_rate = stage.learning_rate * stage.get_lr_multiplier(name)
        members[learning_rate, stage.weight_decay * (parameter.ndim > 1)].append(parameter)
    groups = [
        {"params": group, "initial_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), group in members.items()
    ]
    if stage.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(0.9, stage.beta2), fused=True)
    if stage.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, alpha=0.9)
    optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
    # Fused SGD would leave the momentum uninitialized if its first step were skipped.
    for parameter in parameters.values():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
