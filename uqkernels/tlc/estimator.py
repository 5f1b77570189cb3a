"""TLC-L's confidence estimator (the paper's Section 3.2 and Appendix E), on plain tensors."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from uqkernels.errors import InputError
from uqkernels.hf.models.features import write_tensors
from uqkernels.hf.models.fingerprints import quantised_fingerprint, sign_fingerprint

_FORMAT, _VERSION = "uqkernels.tlc.estimator", "1"


class Estimator(nn.Module):
    """A Transformer encoder over an image's features and a caption's, then an MLP on each token.

    `width` is the captioner's own by default. `captioner` records the model that the features come from:
    its `name`, its `fingerprint` and the `prompt`.
    """

    def __init__(
        self,
        image_size: int,
        token_size: int,
        *,
        width: int | None = None,
        layers: int = 4,
        heads: int = 4,
        hidden: int = 512,
        max_tokens: int = 256,
        captioner: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        width = width or token_size
        if width % heads:
            raise InputError(f"the estimator's width, {width}, must be a multiple of its {heads} heads")
        self.shape = {
            "image_size": image_size, "token_size": token_size, "width": width, "layers": layers,
            "heads": heads, "hidden": hidden, "max_tokens": max_tokens,
        }  # fmt: skip
        self.captioner = captioner or {}

        def entrance(size: int) -> nn.Module:
            return nn.Sequential(nn.LayerNorm(size), nn.Identity() if size == width else nn.Linear(size, width))

        def block() -> nn.Module:
            layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
            layer.self_attn.dropout = 0.0  # which keeps fused attention available on a CPU
            return layer

        self.image, self.token = entrance(image_size), entrance(token_size)
        self.position = nn.Parameter(0.02 * torch.randn(max_tokens, width))
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, 1))

    def __repr__(self) -> str:
        return f"Estimator({self.shape}, captioner={self.captioner.get('name')!r})"

    def forward(
        self, image: Tensor, tokens: Tensor, image_mask: Tensor | None = None, token_mask: Tensor | None = None
    ) -> Tensor:
        """Logits [B, T] from `image` [B, S, image_size] and `tokens` [B, T, token_size].

        A token's feature is the decoder's last state after the token is fed in; the end token is left out.
        The masks are True on real entries. One pass scores all of a caption's tokens.
        """
        wanted = self.shape["image_size"], self.shape["token_size"]
        if image.dim() != 3 or tokens.dim() != 3 or (image.shape[2], tokens.shape[2]) != wanted:
            raise InputError(
                f"the estimator takes [B, S, {wanted[0]}] and [B, T, {wanted[1]}], "
                f"not {list(image.shape)} and {list(tokens.shape)}"
            )
        count = tokens.shape[1]
        if count > len(self.position):
            raise InputError(f"the estimator reads at most {len(self.position)} tokens, not {count}")
        device = self.position.device
        masks = [
            torch.ones(x.shape[:2], dtype=torch.bool, device=device) if mask is None else mask.to(device).bool()
            for x, mask in ((image, image_mask), (tokens, token_mask))
        ]
        hidden = ~torch.cat(masks, 1)
        parts = self.image(image.to(self.position)), self.token(tokens.to(self.position)) + self.position[:count]
        x = torch.cat(parts, 1).masked_fill(hidden[..., None], 0.0)
        for block in self.blocks:
            x = block(x, src_key_padding_mask=hidden)
        return self.head(x[:, image.shape[1] :])[..., 0]

    @torch.no_grad()
    def confidence(
        self, image: Tensor, tokens: Tensor, image_mask: Tensor | None = None, token_mask: Tensor | None = None
    ) -> Tensor:
        """`forward` as probabilities, float32 [B, T]."""
        if self.training:
            raise InputError("the estimator is in training mode, where dropout is on: call .eval()")
        return self(image, tokens, image_mask, token_mask).float().sigmoid()

    def check_captioner(self, model: Any) -> None:
        """Refuse a model whose features the estimator was not trained on."""
        signs, quantised = self.captioner.get("fingerprint"), self.captioner.get("quantised")
        if (signs and signs != sign_fingerprint(model)) or (
            quantised and quantised != quantised_fingerprint(model).get("quantised")
        ):
            raise InputError(
                f"the estimator belongs to {self.captioner.get('name') or 'another captioner'}, "
                "and this model has other weights"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        metadata = {"format": _FORMAT, "format_version": _VERSION}
        metadata |= {"shape": json.dumps(self.shape), "captioner": json.dumps(self.captioner)}
        write_tensors(Path(path), {name: x.contiguous() for name, x in self.state_dict().items()}, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Estimator":
        if not Path(path).is_file():
            raise InputError(f"there is no estimator at {path}")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise InputError(f"{path} is not an estimator from `uqkernels tlc train`")
                if (version := metadata.get("format_version")) != _VERSION:
                    raise InputError(f"{path} has format version {version}, and this release reads {_VERSION}")
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file: {error}") from None
        with torch.device("meta"):
            estimator = cls(**json.loads(metadata["shape"]), captioner=json.loads(metadata["captioner"]))
        estimator.load_state_dict(weights, assign=True)
        return estimator.to(device).eval()
