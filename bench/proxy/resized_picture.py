"""What the proxy's test picture shows in bfloat16, where a photo shows nothing. docs/proxy.md has the figures.

    python -m bench.proxy.resized_picture

The upstream is stock transformers with eager attention, and both sides run the real SmolVLM-256M at one tile.
"""

import statistics
from dataclasses import replace

import torch
from PIL import Image

import uqkernels as uq
from uqkernels.hf.models.loading import load
from uqkernels.serving import resizing


def main() -> None:
    ours, stock = load(dtype="bfloat16"), load(dtype="bfloat16", attention="eager", fuse=False)
    picture, copy = resizing.pictures()
    upstreams = {
        "alike": (stock, picture),
        "straight to one tile": (replace(stock, resolution=512), picture),
        "bilinear": (stock, picture.resize((512, 512), Image.Resampling.BILINEAR)),
        "no filter": (stock, picture.resize((512, 512), Image.Resampling.NEAREST)),
    }
    answers, theirs = [], []
    for loaded, image in upstreams.values():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        inputs = loaded.prompts([[image]], [resizing.QUESTION])
        output = loaded.model.generate(**inputs, max_new_tokens=resizing.ANSWER_TOKENS, **options)
        answers.append(ids := output.sequences[0, inputs.input_ids.shape[1] :].tolist())
        theirs.append(torch.cat(output.logits).float().log_softmax(-1)[range(len(ids)), ids].tolist())
    for name, ids, upstream in zip(upstreams, answers, theirs, strict=True):
        inputs, config = ours.prompts([[picture], [copy]], [resizing.QUESTION] * 2), uq.VAUQConfig(replay="cached")
        own, again = (answer.token_logprob for answer in uq.score(ours.model, inputs, [ids] * 2, config))
        gaps = [[abs(a - b) for a, b in zip(own, other, strict=True)] for other in (upstream, again)]
        gap, rounding = map(statistics.fmean, gaps)
        print(f"{name}: mean gap {gap:.3f}, rounding {rounding:.3f}, noticed {resizing.differs(*gaps)}", flush=True)


if __name__ == "__main__":
    main()
