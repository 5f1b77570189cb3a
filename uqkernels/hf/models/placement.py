"""Where a model's weights are, once accelerate has spread them over devices or offloaded them."""

from typing import Any

import torch
from torch import Tensor, nn


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def only_moves_tensors(module: nn.Module) -> bool:
    """Whether accelerate has wrapped `module`, and for nothing but bringing its weights and inputs to a device."""
    hooks = accelerate_hooks(module)
    return bool(hooks) and all(type(hook).__name__ in ("AlignDevicesHook", "CpuOffload") for hook in hooks)


def input_device(model: Any) -> torch.device:
    """Where the model's inputs go. An offloaded model's own `device` is "meta", which holds no values."""
    if (device := model.device).type != "meta":
        return device
    places = (
        getattr(hook, "execution_device", None) for module in model.modules() for hook in accelerate_hooks(module)
    )
    return torch.device(next((place for place in places if place is not None), device))


def stored_weight(model: nn.Module, name: str) -> Tensor:
    """The values of the parameter `name`, from the host's memory or the disk if it is offloaded."""
    weight, path = model.get_parameter(name), name.split(".")
    for depth in reversed(range(len(path))) if weight.is_meta else ():
        for hook in accelerate_hooks(model.get_submodule(".".join(path[:depth]))):
            if getattr(hook, "offload", False):
                return hook.weights_map[".".join(path[depth:])].to(weight.dtype)
    return weight
