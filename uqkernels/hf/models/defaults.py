"""The default models and prompt. They are kept apart from the loading code so that `--help` needs no torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPE_NAMES = ("float32", "bfloat16", "float16")
QUANTISATIONS = ("4bit", "8bit")
CAPTION_INSTRUCTION = "Caption the image in a few words."
DESCRIPTION_INSTRUCTION = "Describe this image in detail."
# The helper models of the sampling baselines.
ENTAILMENT_MODEL = "facebook/bart-large-mnli"
REPHRASING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The default limits on an answer's tokens: room for a whole description, and for anything shorter.
ANSWER_TOKENS, SHORT_ANSWER_TOKENS = 1024, 128
