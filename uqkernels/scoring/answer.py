"""A scored answer."""

from dataclasses import dataclass
from typing import Any

from uqkernels.errors import InputError
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.config import VAUQConfig
from uqkernels.view.render import View

_OPTIONAL = ("text", "thinking", "doubt", "claims", "doubt_weights")


@dataclass(frozen=True, repr=False)
class Answer:
    """An answer of M tokens to a prompt with n image tokens. Entropies are in nats.

    Attributes:
        token_ids: M ids, with no padding.
        vauq: `entropy - alpha * image_information`. Higher means more likely wrong.
        entropy, masked_entropy: the mean over the tokens, with the whole image and with the core hidden.
        image_information: `masked_entropy - entropy`.
        token_entropy, token_logprob, token_masked_entropy, token_masked_logprob: M values each.
        image_attention: the attention that the answer paid to each of the n image tokens, in sequence order.
        core: the hidden image tokens, as ascending positions in the unpadded prompt.
        risk: the probability of being wrong; None without a calibration.
        config: the settings that were used.
        truncated: whether a limit on length or time cut the answer off; None for an answer that was given.
        text: the decoded answer, without white space around it; None without `processor=`.
        thinking: whether the prompt ended by opening a model's reasoning, so that `text` starts inside it.
        doubt: from 0 to 1, that of the most doubtful claim; None without `claims=True`, like the next two.
        claims: the objects, numbers and other pieces of `text` that the image can bear out, in order.
        doubt_weights: the name of the weights that turned the claims' signals into doubts.
    """

    token_ids: list[int]
    vauq: float
    entropy: float
    masked_entropy: float
    image_information: float
    token_entropy: list[float]
    token_logprob: list[float]
    token_masked_entropy: list[float]
    token_masked_logprob: list[float]
    image_attention: list[float]
    core: list[int]
    risk: float | None
    config: VAUQConfig
    truncated: bool | None = None
    text: str | None = None
    thinking: bool = False
    doubt: float | None = None
    claims: list[Claim] | None = None
    doubt_weights: str | None = None

    @property
    def fields(self) -> dict[str, Claim]:
        """The claims of a JSON answer, by path: `total`, `items[0].price`."""
        return {claim.name: claim for claim in self.claims or () if claim.kind == "field"}

    @property
    def doubtful(self) -> bool | None:
        """Whether any claim is. None without claims."""
        return None if self.claims is None else any(claim.doubtful for claim in self.claims)

    @property
    def unchecked(self) -> list[tuple[int, int]] | None:
        """The spans of `text`, as start and stop, that state something which no claim covers. None without claims."""
        from uqkernels.scoring.claims.unchecked import unchecked

        return None if self.claims is None or self.text is None else unchecked(self.text, self.claims, self.thinking)

    @property
    def cleaned(self) -> str | None:
        """`text` without its doubtful statements. None without claims."""
        from uqkernels.scoring.claims.cleaning import cleaned

        return None if self.claims is None or self.text is None else cleaned(self.text, self.claims, self.thinking)

    def beside_claims(self) -> dict[str, Any]:
        """`unchecked` and `cleaned` as JSON. Empty without claims."""
        if self.text is None or (spans := self.unchecked) is None:
            return {}
        unchecked = [{"text": self.text[start:stop], "start": start, "stop": stop} for start, stop in spans]
        return {"unchecked": unchecked, "cleaned": self.cleaned}

    def to_json(self) -> dict[str, Any]:
        """The text, the doubt and the claims are there only if they were asked for."""
        values = {**vars(self), "config": self.config.to_json(), **self.beside_claims()}
        values["claims"] = self.claims and [claim.to_json() for claim in self.claims]
        return {name: x for name, x in values.items() if name not in _OPTIONAL or (x is not None and x is not False)}

    def __repr__(self) -> str:
        shown = [f"{len(self.token_ids)} tokens" if self.text is None else repr(_shortened(self.text))]
        scores = ("doubt", "risk", "vauq", "entropy")
        shown += [f"{name}={value:.3f}" for name in scores if (value := getattr(self, name)) is not None]
        if self.claims is not None:
            doubtful = list(dict.fromkeys(claim.text for claim in self.claims if claim.doubtful))
            shown.append(f"{len(self.claims)} claims, doubtful: {_shortened(', '.join(doubtful)) or 'none'}")
        return f"Answer({', '.join(shown)})"

    def _repr_html_(self) -> str | None:
        """For a notebook: the text with its claims coloured. `uq.show` adds the photo."""
        return None if self.claims is None else plain_view(self)._repr_html_()


def plain_view(answer: Answer) -> View:
    """The answer's text and claims, with no photos."""
    if answer.text is None or answer.claims is None:
        raise InputError("this answer has no claims to show: make it with processor= and claims=True")
    unchecked = answer.unchecked or ()
    return View(answer.text, answer.claims, answer.doubt_weights, bool(answer.truncated), unchecked=unchecked)


def _shortened(text: str, width: int = 60) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else line[: width - 3] + "..."
