"""The prompts of some jobs as one batch, padded on the left as a `Trace` has them."""

from collections.abc import Sequence

import torch

from uqkernels.engine.planning import PromptLayout
from uqkernels.vllm.jobs import Job


class PaddedPrompts:
    """What a `Trace` asks of its engine's prompts. `ids`, `present` and `is_image` are [B, P]."""

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self.length = max(len(job.prompt) for job in jobs)
        self.padding = [self.length - len(job.prompt) for job in jobs]
        ids = torch.tensor([[*[0] * count, *job.prompt] for count, job in zip(self.padding, jobs, strict=True)])
        is_image, self.layouts = torch.zeros_like(ids, dtype=torch.bool), []
        for index, (count, job) in enumerate(zip(self.padding, jobs, strict=True)):
            is_image[index, count:][job.image_columns] = True
            image_end = job.image_end and count + job.image_end
            self.layouts.append(PromptLayout(index, self.length, image_end, frozenset(range(count))))
        present = torch.arange(self.length) >= torch.tensor(self.padding)[:, None]
        self.ids, self.present, self.is_image = (x.to(device) for x in (ids, present, is_image))

    def cache_is_whole(self) -> bool:
        return True
