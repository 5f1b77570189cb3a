"""A processor for the random LLaVA, made with nothing to download, and a description for that model to say."""

import tokenizers
import transformers

from uqkernels.hf.models.random_llava import IMAGE_TOKEN

DESCRIPTION = " A cat, a dog, a sofa, a lamp, a table, a window, a book, a vase, a clock and a chair."
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_OTHER_WORDS = "sleeps on Is there a in the image Answer yes or no Yes No user assistant"  # those of a claim's check


def llava_processor() -> transformers.LlavaProcessor:
    """Each word that the benchmark uses is one token, as it would be in a real vocabulary. Others are spelled out."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = " ".join([DESCRIPTION, _OTHER_WORDS])
    words = [word for spaced, _ in split.pre_tokenize_str(text) for word in (spaced, spaced[1:]) if word]
    known = list(dict.fromkeys(["<pad>", *sorted(split.alphabet()), *words]))
    tokens = [*known, *(f"<{number}>" for number in range(len(known), IMAGE_TOKEN)), "<image>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(tokens)}, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = split, tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", extra_special_tokens={"image_token": "<image>"}
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    return transformers.LlavaProcessor(
        images, tokenizer, chat_template=_TEMPLATE,
        patch_size=14, num_additional_image_tokens=1, vision_feature_select_strategy="default",
    )  # fmt: skip
