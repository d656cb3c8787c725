"""How far an output is from the original model's, on one input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F

from kexp.errors import KexpError
from kexp.models.scenario import named_leaves
from kexp.models.sources.python import blaming, user_function

# Cosine: half of what OpenVINO's int8 costs MiniLM, and it moves the similarity of two embeddings by about 0.002.
# KL, in nats: about what llama.cpp's Q8_0 costs a small language model, which its users accept as lossless.
DEFAULT_LIMITS = {"cosine": 1e-3, "kl": 5e-3}
NARROWEST_EMBEDDING = 16  # in fewer numbers, a direction says little about the values
EMBEDDINGS = ("sentence_embedding", "_embeds", "last_hidden_state", "token_embeddings")  # the first kind that is there
NAME_A_LOSS = (
    "Give accuracy.loss=kl for logits, cosine for an embedding, or package.module:function for a function of the "
    "output and the original model's."
)

Mask = torch.Tensor | None


@dataclass(frozen=True)
class Loss:
    name: str
    outputs: tuple[str, ...] = ()  # those that are compared; a function of the user's gets the whole output
    function: Callable[[Any, Any], Any] | None = None

    def measure(self, got: Any, wanted: Any, mask: Mask) -> tuple[float, float | None]:
        """The loss, and for logits the share of positions with the same top token."""
        if self.function:
            with blaming("accuracy.loss"):
                loss = float(self.function(got, wanted))
            if loss < -1e-6:
                raise KexpError(f"accuracy.loss returned {loss:g}. A loss is 0 for equal outputs, and never less.")
            return loss, None
        ours, theirs = _tensors(got), _tensors(wanted)
        pairs = [(_unpadded(ours[name], mask), _unpadded(theirs[name], mask)) for name in self.outputs]
        if self.name == "cosine":
            return float(torch.stack([_cosine_loss(*pair) for pair in pairs]).max()), None
        agreement = fmean(float((_classes(a).argmax(-1) == _classes(b).argmax(-1)).double().mean()) for a, b in pairs)
        return fmean(_divergence(*pair) for pair in pairs), agreement


def loss_for(asked: str, output: Any, generates: bool) -> Loss:
    """`auto` goes by the names in the output."""
    if asked not in ("auto", *DEFAULT_LIMITS):
        return Loss("the user's", function=user_function(asked, "accuracy.loss"))
    tensors = _tensors(output)
    if not tensors:
        raise KexpError("The model returns no floating-point tensor; give accuracy.loss=package.module:function.")
    first, logits = next(iter(tensors)), tuple(name for name in tensors if name.endswith("logits"))
    if asked == "kl" or (asked == "auto" and (logits or generates)):
        if asked == "auto" and any(math.prod(tensors[name].shape[-1:]) == 1 for name in logits):
            raise KexpError(f"The model returns a lone logit, which may be a score on any scale. {NAME_A_LOSS}")
        return Loss("kl", logits or (first,))
    kinds = (tuple(name for name in tensors if name.endswith(kind)) for kind in EMBEDDINGS)
    outputs = next(filter(None, kinds), tuple(tensors))
    if asked == "auto" and min(_width(tensors[name]) for name in outputs) < NARROWEST_EMBEDDING:
        raise KexpError(f"kexp cannot tell what the model's output means. {NAME_A_LOSS}")
    return Loss("cosine", outputs)


def reads_all(loss: Loss, output: Any) -> bool:
    return set(_tensors(output)) <= set(loss.outputs)


def _tensors(output: Any) -> dict[str, torch.Tensor]:
    leaves = {name.rstrip("']"): x for name, x in named_leaves(output) if isinstance(x, torch.Tensor)}
    return {name: x for name, x in leaves.items() if x.is_floating_point()}


def _width(x: torch.Tensor) -> int:
    return x.shape[-1] if x.dim() == 3 else x.numel()


def _unpadded(x: torch.Tensor, mask: Mask) -> torch.Tensor:
    return (x[mask][None] if mask is not None and x.dim() == 3 and x.shape[:2] == mask.shape else x).double()


def _cosine_loss(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """States of tokens are pooled in each usual way, by the mean, the first and the last. The worst counts."""
    pair = got, wanted
    ours, theirs = (torch.cat([x.mean(1), x[:, 0], x[:, -1]]) if x.dim() == 3 else x.reshape(1, -1) for x in pair)
    return (F.normalize(ours, eps=1e-300) - F.normalize(theirs, eps=1e-300)).square().sum(1).max() / 2


def _classes(logits: torch.Tensor) -> torch.Tensor:
    """A lone logit, such as a reranker's, is a choice between two classes."""
    return F.pad(torch.atleast_1d(logits), (0, 1)) if math.prod(logits.shape[-1:]) == 1 else logits


def _divergence(got: torch.Tensor, wanted: torch.Tensor) -> float:
    ours, theirs = _classes(got).log_softmax(-1), _classes(wanted).log_softmax(-1)
    terms = torch.where(theirs == -math.inf, 0, theirs.exp() * (theirs - ours))
    return float(terms.sum(-1).mean().clamp(min=0))
