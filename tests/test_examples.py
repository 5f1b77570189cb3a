import pytest
import torch
import torch.nn.functional as F

from examples import paged_vauq as toy


def dense(x, hidden):
    """The toy model in float64 with no cache: each row's entropy, and its attention in the watched layers."""
    x, received = x.double(), 0
    visible = torch.ones(len(x), len(x)).tril().bool().index_fill(1, hidden, False)
    for layer, weight in enumerate(toy.QKV.double()):
        q, k, v = (F.rms_norm(x, [toy.WIDTH]) @ weight.T).view(len(x), 8, 16).transpose(0, 1).split([4, 2, 2])
        weights = (q @ k.repeat_interleave(2, 0).mT / 4).masked_fill(~visible, -torch.inf).softmax(-1)
        received += weights.sum(0) * (layer in toy.WATCHED)
        x = x + (weights @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)
    return torch.special.entr((F.rms_norm(x, [toy.WIDTH]) @ toy.HEAD.double().T).softmax(-1)).sum(-1), received


def test_paged_vauq_equals_the_definition():
    tokens, vauq = toy.answer_and_score(toy.PROMPT, toy.IS_IMAGE, 6)
    whole = torch.cat([toy.PROMPT, toy.EMBED[tokens]])
    entropy, received = dense(whole, torch.arange(0))
    masked, _ = dense(whole, received[70:, 20:60].sum(0).topk(24).indices + 20)
    assert vauq == pytest.approx((1.6 * entropy - 0.6 * masked)[69:-1].mean().item(), abs=1e-4)
