"""How far our log-probabilities are from vLLM's, when the two resize an image alike and when they do not.

    .venv-vllm/bin/python -m bench.proxy.tolerance

It is the basis of the proxy's warning, in docs/proxy.md. vLLM runs the real SmolVLM-256M in float32, at one tile.
"""

from dataclasses import replace
from pathlib import Path

import uqkernels as uq
from bench import servers
from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import load

MODEL, ASKED = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
ENGINE = (
    "--dtype", "float32", "--enforce-eager", "--max-model-len", "2048", "--limit-mm-per-prompt", '{"image": 1}',
    "--mm-processor-kwargs", '{"do_image_splitting": false}',
)  # fmt: skip
# Our copy's. At 512 it has the same one tile, but does not first scale the photo up.
RESOLUTIONS = {"alike": None, "differently": 512}


def main() -> None:
    photos = list(map(read_image, sorted(Path("examples/photos").glob("*.png"))))
    options = {"max_tokens": 32, "temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
    with servers.serving(*servers.VLLM, "--model", MODEL, *ENGINE) as engine:
        create = engine.client.chat.completions.create
        replies = [create(model=MODEL, messages=servers.question(photo, ASKED), **options) for photo in photos]
    loaded = load(MODEL, dtype="float32")
    for resized, resolution in RESOLUTIONS.items():
        gaps = []
        for photo, reply in zip(photos, replies, strict=True):
            inputs, (choice,) = replace(loaded, resolution=resolution).prompts([[photo]], [ASKED]), reply.choices
            assert inputs.input_ids[0].tolist() == reply.prompt_token_ids
            (answer,) = uq.score(loaded.model, inputs, [choice.token_ids], uq.VAUQConfig(replay="cached"))
            pairs = zip(choice.logprobs.content, answer.token_logprob, strict=True)
            gaps.append(max(abs(theirs.logprob - ours) for theirs, ours in pairs))
        print(f"resized {resized}:", *(f"{gap:.2g}" for gap in gaps))


if __name__ == "__main__":
    main()
