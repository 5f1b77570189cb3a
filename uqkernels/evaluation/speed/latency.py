"""What each method costs for one request, beside a plain answer."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from uqkernels import ops
from uqkernels.baselines import helpers, sampled, single_pass
from uqkernels.baselines.meanings import cluster
from uqkernels.baselines.three_passes import three_passes
from uqkernels.evaluation.speed import timing
from uqkernels.hf.backend import NAME
from uqkernels.hf.branches.sampling import sample
from uqkernels.hf.models import random_llava
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_generation
from uqkernels.vauq import api
from uqkernels.vauq.config import VAUQConfig, resolve


@dataclass(frozen=True)
class RandomRequests:
    """Requests to `random_llava`. It has no tokenizer, so the helper models, which read text, are left out."""

    model: Any

    def inputs(self, seed: int) -> Any:
        return random_llava.prompt(self.model, seed=seed)

    def rephrase(self, seed: int) -> list[str]:
        return []

    def perturbed(self, seed: int, questions: Sequence[str]) -> Any:
        each = [self.inputs(seed + step) for step in range(len(sampled.BLUR_RADII))]
        return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}

    def cluster(self, answers: Sequence[Sequence[int]]) -> None:
        pass


@dataclass(frozen=True)
class PhotoRequests:
    loaded: LoadedModel
    image: Image.Image
    question: str
    entailment_model: str = helpers.ENTAILMENT_MODEL
    rephrasing_model: str = helpers.REPHRASING_MODEL

    @property
    def model(self) -> Any:
        return self.loaded.model

    def _photo(self, seed: int) -> Image.Image:
        """A new image for each request: the same photo, less a few columns."""
        return self.image.crop((min(seed % 31, self.image.width // 16), 0, *self.image.size))

    def inputs(self, seed: int) -> Any:
        return self.loaded.prompts([[self._photo(seed)]], [self.question])

    def rephrase(self, seed: int) -> list[str]:
        heats = sampled.REPHRASING_TEMPERATURES
        rephraser = helpers.rephraser(self.rephrasing_model, str(self.model.device))
        return rephraser([self.question] * len(heats), heats, range(seed, seed + len(heats)))

    def perturbed(self, seed: int, questions: Sequence[str]) -> Any:
        blurred = [[self._photo(seed).filter(ImageFilter.GaussianBlur(radius))] for radius in sampled.BLUR_RADII]
        return self.loaded.prompts(blurred, questions)

    def load_helpers(self, methods: Sequence[str]) -> None:
        """Ahead of time, so that their weights count towards no method's memory."""
        device = str(self.model.device)
        if "vl_uncertainty" in methods:
            helpers.rephraser(self.rephrasing_model, device)
        if {"vl_uncertainty", "semantic_entropy"} & set(methods):
            helpers.entailment(self.entailment_model, device)

    def cluster(self, answers: Sequence[Sequence[int]]) -> None:
        texts = self.loaded.tokenizer.batch_decode(answers, skip_special_tokens=True)
        cluster([self.question], [texts], helpers.entailment(self.entailment_model, str(self.model.device)))


class _Request:
    """One request, answered with exactly `tokens` tokens and scored by one method. Each method is timed by phase."""

    def __init__(self, requests: RandomRequests | PhotoRequests, config: VAUQConfig, tokens: int, seed: int) -> None:
        self.requests, self.model, self.config, self.seed = requests, requests.model, config, seed
        self.length = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        self.inputs = requests.inputs(seed)
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def _phase(self, name: str, attention: str | None = None) -> Iterator[None]:
        if attention is not None:
            self.model.set_attn_implementation(attention)
        start = timing.now()
        with torch.no_grad():
            yield
        self.seconds[name] += timing.now() - start

    def _generate(self, **options: Any) -> Any:
        return self.model.generate(**self.inputs, **self.length, do_sample=False, num_beams=1, **options)

    def plain(self, **options: Any) -> Any:
        with self._phase("answer", "sdpa"):
            return self._generate(**options)

    def _ours(self, replay: Any) -> None:
        with self._phase("answer", NAME), api.observe(self.model, replace(self.config, replay=replay)) as run:
            output = self._generate()
        with self._phase("scoring"):
            run.answers(output)

    def exact(self) -> None:
        self._ours("exact")

    def cached(self) -> None:
        self._ours("cached")

    def three_passes(self) -> None:
        answer = self.plain()[0, -self.length["max_new_tokens"] :].tolist()
        assert self.config.layers is not None and self.config.mask_ratio is not None
        with self._phase("scoring", "eager"):
            three_passes(self.model, self.inputs, answer, self.config.layers, self.config.mask_ratio)

    def perplexity(self) -> None:
        output = self.plain(output_logits=True, return_dict_in_generate=True)
        with self._phase("scoring"):
            logits = torch.stack(output.logits, dim=1)
            logprob = ops.token_stats(logits, output.sequences[:, -logits.shape[1] :]).logprob
            assert logprob is not None
            single_pass.perplexity(logprob, logprob.new_tensor([logprob.shape[1]])).item()

    def svar(self) -> None:
        with self._phase("answer", NAME):
            anatomy = examine(self.model)
            layers = single_pass.svar_layers(anatomy.depth)
            recorder = Recorder(
                self.model, anatomy, CaptureSpec(tuple(i for i in anatomy.attention_layers if i in layers))
            )
            with recorder.attached():
                output = self._generate()
        with self._phase("scoring"):
            trace = trace_generation(recorder, output)
            mass = trace.sums(exact=True).mass[:, None, None] / anatomy.text_config.num_attention_heads
            single_pass.svar(mass, trace.prompt.is_image, trace.lengths).item()

    def eigenscore(self) -> None:
        self.plain()
        with self._phase("scoring"):
            middle = max(self.model.config.get_text_config(decoder=True).num_hidden_layers // 2, 1)
            drawn = sample(self.model, self.inputs, [self.seed], sampled.SAMPLES, state_layer=middle, **self.length)
            assert drawn.states is not None
            sampled.eigenscore(drawn.states).item()

    def semantic_entropy(self) -> None:
        self.plain()
        with self._phase("scoring"):
            (answers,) = sample(self.model, self.inputs, [self.seed], sampled.SAMPLES, **self.length).token_ids
        with self._phase("helpers"):
            self.requests.cluster(answers)

    def vl_uncertainty(self) -> None:
        self.plain()
        with self._phase("helpers"):
            questions = self.requests.rephrase(self.seed)
        with self._phase("scoring"):
            seeds = range(self.seed, self.seed + len(sampled.BLUR_RADII))
            drawn = sample(self.model, self.requests.perturbed(self.seed, questions), seeds, **self.length)
        with self._phase("helpers"):
            self.requests.cluster([ids for (ids,) in drawn.token_ids])


METHODS = {
    "exact": "VAUQ, exact replay",
    "cached": "VAUQ, cached replay",
    "three_passes": "VAUQ, the authors' three passes",
    "vl_uncertainty": "VL-Uncertainty",
    "semantic_entropy": "Semantic Entropy",
    "eigenscore": "EigenScore",
    "svar": "SVAR",
    "perplexity": "Perplexity",
}


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "p95": float(np.percentile(values, 95))}


def measure(
    requests: RandomRequests | PhotoRequests,
    methods: Sequence[str],
    config: VAUQConfig | None = None,
    tokens: int = 32,
    rounds: int = 5,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> dict[str, Any]:
    """Each method's seconds and peak memory, from interleaved rounds after one that warms up and counts memory.

    `added` is a method's time less that of the same round's plain answer, so it includes observation.
    """
    model, names = requests.model, ["plain", *methods]
    config = resolve(examine(model), config)[0]
    memory: dict[str, int | None] = {}
    phases: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    turns = [(turn, name) for turn in range(rounds + 1) for name in (names[::-1] if turn % 2 else names)]
    seeds = itertools.count(step=8)  # no two samples share one, so the entailment model never meets a pair again
    try:
        for turn, name in track(turns):
            request = _Request(requests, config, tokens, next(seeds))
            if turn == 0:
                memory[name] = timing.peak_bytes(getattr(request, name), model.device)
            else:
                getattr(request, name)()
                phases[name].append(request.seconds)
    finally:
        model.set_attn_implementation(NAME)

    totals = {name: [sum(seconds.values()) for seconds in own] for name, own in phases.items()}
    results = {
        name: {
            "total": _spread(totals[name]),
            "added": _spread([own - plain for own, plain in zip(totals[name], totals["plain"], strict=True)]),
            **{phase: _spread([seconds[phase] for seconds in phases[name]]) for phase in phases[name][0]},
            "peak_bytes": memory[name],
        }
        for name in names
    }
    settings = {"prompt_tokens": request.inputs["input_ids"].shape[1], "answer_tokens": tokens, "rounds": rounds}
    place = {"device": str(model.device), "dtype": str(model.dtype).removeprefix("torch.")}
    return {"machine": timing.machine(), **place, **settings, "config": config.to_json(), "methods": results}
