"""VAUQ's settings, and each model's presets."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from uqkernels.errors import InputError

if TYPE_CHECKING:
    from uqkernels.hf.models.anatomy import Anatomy


@dataclass(frozen=True)
class VAUQConfig:
    """A setting left at None comes from the model's preset.

    Attributes:
        layers: the decoder layers whose attention picks the core, such as `range(10, 25)`.
        mask_ratio: the share of the image tokens that forms the core, 0 to 1.
        alpha: the weight of the image information in the score.
        replay: "exact" is the definition; "cached" is a faster approximation.
    """

    layers: range | None = None
    mask_ratio: float | None = None
    alpha: float | None = None
    replay: Literal["exact", "cached"] = "exact"

    def __post_init__(self) -> None:
        layers = self.layers
        if layers is not None and not (isinstance(layers, range) and layers and layers.start >= 0 and layers.step == 1):
            raise InputError(f"layers must be a range of consecutive layers such as range(10, 25), not {layers!r}")
        for name, top, wanted in (("mask_ratio", 1, "between 0 and 1"), ("alpha", math.inf, "0 or more")):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, numbers.Real) or not 0 <= float(value) <= top or math.isinf(value):
                raise InputError(f"{name} must be a number, {wanted}, not {value!r}")
            object.__setattr__(self, name, float(value))
        if self.replay not in ("exact", "cached"):
            raise InputError(f'replay must be "exact" or "cached", not {self.replay!r}')

    def to_json(self) -> dict[str, Any]:
        """`layers` becomes `[start, stop]`."""
        return {
            **vars(self),
            "layers": None if self.layers is None else [self.layers.start, self.layers.stop],
        }


DATASETS = ("vilp", "mmvet", "visualcot", "cvbench")


class _Preset(NamedTuple):
    depth: int
    layers: range
    alpha: tuple[float, ...]  # by data set
    mask_ratio: tuple[float, ...]


# The paper's Appendix E, but for SmolVLM, which the paper does not cover: its settings are from bench/vauq/README.md.
_LLAVA_7B = _Preset(32, range(10, 25), (0.6, 0.6, 0.3, 1.2), (0.6, 0.4, 0.6, 0.3))
_LLAVA_13B = _Preset(40, range(10, 35), (1.5, 0.4, 0.2, 1.2), (0.2, 0.3, 0.6, 0.4))
_SMOLVLM = _Preset(30, range(10, 25), (0.1,) * 4, (0.8,) * 4)
_BY_FAMILY = {
    "qwen2_5_vl": _Preset(28, range(12, 26), (0.8, 0.1, 0.1, 2.0), (0.8, 0.6, 0.5, 0.6)),
    "internvl": _Preset(36, range(10, 25), (0.5, 0.1, 0.1, 0.2), (0.7, 0.5, 0.5, 0.6)),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}


def preset(model: Any, dataset: str = "vilp") -> VAUQConfig:
    """The settings for a model, or its configuration, on one of the paper's four data sets.

    A model outside the paper gets its family's settings, or else LLaVA-1.5-7B's, with the layers scaled to
    its depth.
    """
    name = dataset.lower().replace("-", "").replace(" ", "")
    if name not in DATASETS:
        raise InputError(f"there is no preset for {dataset!r}: choose from {', '.join(DATASETS)}")
    config = getattr(model, "config", model)
    text = config.get_text_config(decoder=True)
    depth = getattr(text, "decoder_layers", None) or text.num_hidden_layers  # BART's other name counts its encoder
    is_13b = (config.model_type, depth) == ("llava", _LLAVA_13B.depth)
    known = _LLAVA_13B if is_13b else _BY_FAMILY.get(config.model_type, _LLAVA_7B)
    start = known.layers.start * depth // known.depth
    stop = max(start + 1, round(known.layers.stop * depth / known.depth))
    index = DATASETS.index(name)
    return VAUQConfig(range(start, stop), known.mask_ratio[index], known.alpha[index])


def check_depth(layers: range | None, depth: int) -> None:
    if layers is not None and layers.stop > depth:
        raise InputError(f"layers {layers.start} to {layers.stop} go beyond this model's {depth} layers")


def resolve(anatomy: "Anatomy", config: VAUQConfig | None) -> tuple[VAUQConfig, tuple[int, ...]]:
    """`config` with nothing left at None, and those of its layers that have attention to watch."""
    if config is not None and not isinstance(config, VAUQConfig):
        raise InputError(f"config must be a VAUQConfig, not {type(config).__name__}")
    given = {} if config is None else {name: x for name, x in vars(config).items() if x is not None}
    config = replace(preset(anatomy.model), **given)
    assert config.layers is not None
    check_depth(config.layers, anatomy.depth)
    if anatomy.recurrent and config.replay == "cached":
        raise anatomy.refuse('cached replay: its linear-attention layers have no keys to reuse; use replay="exact"')
    watched = tuple(layer for layer in anatomy.attention_layers if layer in config.layers)
    if not watched and anatomy.attention_layers and "layers" not in given:
        return replace(config, layers=range(anatomy.depth)), anatomy.attention_layers
    if not watched:
        raise InputError(f"{config.layers} holds none of this model's attention layers, {anatomy.attention_layers}")
    return config, watched
