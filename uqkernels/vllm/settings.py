"""How an engine scores. The settings reach its processes as JSON, in vLLM's `additional_config`."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.config import VAUQConfig

KEY = "uqkernels"  # in `additional_config`, in a request's `extra_args`, and as the endpoint plugin's name
SCHEDULER, WORKER = "uqkernels.vllm.scheduler.Scheduler", "uqkernels.vllm.worker.Worker"
EXACT_REPLAY = "vLLM keeps no image embeddings, so it has only the cached replay"
_FEWEST_ROWS = 2048

_Layers = tuple[int, int]


class EngineSettings(BaseModel):
    """`docs/vllm.md` describes each. The last three are for `uqkernels run`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    layers: _Layers | None = None
    mask_ratio: float | None = None
    alpha: float | None = None
    replay: Literal["cached"] = "cached"
    calibration: str | None = None
    resolution: Annotated[int, Field(ge=1)] | Literal["native"] | None = "native"
    system: str | None = None
    template_args: dict[str, Any] = {}
    methods: list[str] = []
    method_options: dict[str, Any] = {}
    claims: bool = True
    max_rows: Annotated[int, Field(ge=1)] | None = None
    grid_layers: list[_Layers] = []
    grid_ratios: list[float] = []
    stored_methods: dict[str, Any] = {}

    @classmethod
    def of(cls, config: VAUQConfig | None, calibration: str | os.PathLike[str] | None, **more: Any) -> "EngineSettings":
        if config is not None and config.replay != "cached":
            raise UnsupportedError(f'{EXACT_REPLAY}: ask for replay="cached"')
        path = None if calibration is None else os.path.abspath(calibration)
        return cls._validated({**(config.to_json() if config else {}), "calibration": path, **more})

    @classmethod
    def read(cls, vllm_config: Any) -> "EngineSettings":
        return cls._validated(vllm_config.additional_config.get(KEY, {}))

    @classmethod
    def _validated(cls, given: Any) -> "EngineSettings":
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise InputError(f"the setting {'.'.join(map(str, (KEY, *error['loc'])))}: {error['msg']}") from None

    @property
    def config(self) -> VAUQConfig:
        return VAUQConfig(range(*self.layers) if self.layers else None, self.mask_ratio, self.alpha, "cached")

    def load_calibration(self) -> Calibration | None:
        if self.calibration is None:
            return None
        calibration = Calibration.load(self.calibration)
        refit = "fit one to the results of `uqkernels run --engine vllm`"
        if calibration.config.replay != "cached":
            raise UnsupportedError(f"this calibration is for the exact replay, and {EXACT_REPLAY}: {refit}")
        if any(name.startswith("lens") for rule in calibration.rules.values() for name in rule.weights):
            raise UnsupportedError(f"this calibration uses the lens, whose states vLLM does not keep: {refit}")
        return calibration

    def rows(self, vllm_config: Any) -> int:
        """The most rows in a side pass."""
        return self.max_rows or max(vllm_config.scheduler_config.max_num_batched_tokens, _FEWEST_ROWS)

    def options(self) -> dict[str, Any]:
        return {
            "scheduler_cls": SCHEDULER,
            "worker_cls": WORKER,
            "disable_hybrid_kv_cache_manager": True,  # or sliding-window layers free keys that the replay needs
            "additional_config": {KEY: self.model_dump(mode="json", exclude_defaults=True)},
        }


def engine_options(
    config: VAUQConfig | None = None,
    *,
    calibration: str | os.PathLike[str] | None = None,
    max_rows: int | None = None,
) -> dict[str, Any]:
    """The arguments that make a `vllm.LLM` able to score: `vllm.LLM(name, **engine_options())`.

    Args:
        config: VAUQ's settings, with `replay="cached"`. By default they are the model's preset.
        calibration: the path of a file from `uqkernels fit`, which gives each answer a `risk`.
        max_rows: the most tokens in one side pass, and so in an answer and the text before it, back to the image.
    """
    return EngineSettings.of(config, calibration, max_rows=max_rows).options()


def require_plugins(vllm_config: Any) -> None:
    """Refuses an engine that lacks our scheduler or our worker, since neither works without the other."""
    from vllm.utils.import_utils import resolve_obj_by_qualname

    given = {SCHEDULER: vllm_config.scheduler_config.scheduler_cls, WORKER: vllm_config.parallel_config.worker_cls}
    for ours, theirs in given.items():
        if theirs == ours:
            continue
        kind = resolve_obj_by_qualname(theirs) if isinstance(theirs, str) else theirs
        if ours not in (f"{base.__module__}.{base.__name__}" for base in getattr(kind, "__mro__", ())):
            raise InputError(
                f"this engine cannot score: start it with --scheduler-cls {SCHEDULER} --worker-cls {WORKER}, "
                "or in Python with **uqkernels.vllm.engine_options()"
            )
