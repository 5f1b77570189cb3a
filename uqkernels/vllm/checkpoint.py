"""vLLM's model, described in the terms that the rest of the package has for a transformers model."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from uqkernels.errors import UnsupportedError
from uqkernels.hf.models.anatomy import Anatomy, image_tokens
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import LoadedModel, stop_at_end_of_turn
from uqkernels.vllm.settings import EngineSettings


class Checkpoint:
    """Stands in for a transformers model wherever only its name, its configuration or its fingerprint is read."""

    def __init__(self, vllm_config: Any) -> None:
        self._engine = engine = vllm_config.model_config
        self.config, self.name_or_path, self.dtype = engine.hf_config, engine.model, engine.dtype
        self.device, self.max_length = torch.device("cpu"), engine.max_model_len
        self.settings = EngineSettings.read(vllm_config)
        self.calibration = self.settings.load_calibration()
        self.image_options = dict(getattr(engine.multimodal_config, "mm_processor_kwargs", None) or {})
        self._cache_dtype = vllm_config.cache_config.cache_dtype
        self.fp8_cache = self._cache_dtype.startswith("fp8")
        self.rounds_more = engine.quantization is not None or self.fp8_cache
        # How far a key that is computed again may be from the cached one, as a share of its length, in the first
        # layer and in the last. Rounding builds up over the layers, so only the first can show a small fault.
        adapters = vllm_config.lora_config
        in_float32 = engine.dtype == torch.float32 and (adapters is None or adapters.lora_dtype == torch.float32)
        self.key_tolerances = (0.1, 0.25) if self.rounds_more else (0.002, 0.002) if in_float32 else (0.05, 0.25)

    @functools.cached_property
    def generation_config(self) -> Any:
        ends = self._engine.try_get_generation_config().get("eos_token_id")
        return GenerationConfig(eos_token_id=self.processor_or_tokenizer[1].eos_token_id if ends is None else ends)

    @functools.cached_property
    def processor_or_tokenizer(self) -> tuple[Any, Any]:
        """The checkpoint's processor, and its tokenizer. A checkpoint that has no processor has its tokenizer twice."""
        engine = self._engine
        options = {"revision": engine.tokenizer_revision, "trust_remote_code": engine.trust_remote_code}
        processor = AutoProcessor.from_pretrained(engine.tokenizer, **options)
        return processor, getattr(processor, "tokenizer", processor)

    @functools.cached_property
    def description(self) -> dict[str, str]:
        """Of the weights as transformers has them, since vLLM's own are merged, split and repacked.

        The files are mapped and not read, and a fingerprint looks at only a few values of each weight.
        """
        try:
            model = AutoModelForImageTextToText.from_pretrained(
                self.name_or_path, revision=self._engine.revision, dtype="auto", trust_remote_code=False
            )
        except (OSError, ValueError, ImportError) as error:
            raise UnsupportedError(
                f"results and calibrations name their weights as transformers loads them, and it cannot: {error}"
            ) from None
        return describe_model(model, self.dtype)

    @functools.cached_property
    def loaded(self) -> LoadedModel:
        """The processor with the settings under which prompts are made. A calibration's come first."""
        given = {name: getattr(self.settings, name) for name in ("resolution", "system", "template_args")}
        if self.calibration is not None:
            given["resolution"] = None if given["resolution"] == "native" else given["resolution"]
            given = {name: self.calibration.adopt(name, x or None) for name, x in given.items()}
        processor = self.processor_or_tokenizer[0]
        loaded = _EnginePrompts(self, processor, given["resolution"], given["system"], given["template_args"] or {})
        stop_at_end_of_turn(loaded)
        return loaded

    @property
    def engine_options(self) -> dict[str, Any]:
        """See `Anatomy.engine_options`."""
        as_stored = self._engine.quantization is None or hasattr(self.config, "quantization_config")
        options = {
            "quantization": not as_stored and self._engine.quantization,
            "kv_cache_dtype": self.fp8_cache and self._cache_dtype,
        }
        options = {name: x for name, x in options.items() if x}
        has_images = hasattr(self.loaded.processor, "image_processor")
        if has_images and self.image_options != LoadedModel.image_options(self.loaded):
            options["mm_processor_kwargs"] = self.image_options
        return options


describe_model.register(Checkpoint, lambda checkpoint: checkpoint.description)


class _EnginePrompts(LoadedModel):
    """Places image tokens as the engine's own processor does."""

    def image_options(self) -> dict[str, Any]:
        return self.model.image_options


@dataclass(frozen=True)
class VllmAnatomy(Anatomy):
    """The image tokens' states are gone by the time that a request ends, and a prefix hit never computes them."""

    keeps_prompt_states: ClassVar[bool] = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "VllmAnatomy":
        text = checkpoint.config.get_text_config(decoder=True)
        layers = tuple(range(text.num_hidden_layers))
        return cls(checkpoint, torch.nn.Identity(), text, layers, image_tokens(checkpoint.config))

    @property
    def name(self) -> str:
        return self.model.name_or_path

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.model.engine_options
