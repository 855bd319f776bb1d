"""A mixture's auxiliary loss, which no stage and no micro-batch could compute alone.

It is the number of experts times the sum, over the experts, of the share of all routed tokens that
chose each and its mean probability. Once a pass has found the shares, it is a sum over tokens.
"""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, final

import torch
from torch import Tensor, nn

from dtensor._conversion import boundary
from dtensor._errors import ShardingError
from dtensor._torch import children_of, unrecorded

SWITCH = "output_router_logits"


class Balance(NamedTuple):
    """The model's loss has `coefficient` times the auxiliary loss."""

    coefficient: float
    experts: int
    chosen: int

    def sums(self, logits: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """For each expert, how many tokens chose it and their probabilities, over all routers."""
        found = torch.zeros(2, self.experts, device=logits[0].device)
        for scores in logits:
            probabilities = scores.reshape(-1, self.experts).softmax(-1)
            picks = probabilities.topk(self.chosen, dim=-1).indices
            everyone = torch.arange(self.experts, device=scores.device)
            both = (picks.unsqueeze(-1) == everyone).sum(1).float(), probabilities.float()
            if mask is not None:
                both = both[0] * mask.reshape(-1, 1), both[1] * mask.reshape(-1, 1)
            found = found + boundary.as_plain(torch.stack([each.sum(0) for each in both]))
        return found

    def slopes(self, sums: Tensor) -> Tensor:
        """From the whole batch's `sums`: the loss for a unit of each expert's probability."""
        tokens = sums[0].sum() / self.chosen
        return self.experts * sums[0] / tokens / tokens


def balance_of(model: Any) -> Balance:
    """It tries the model's own code on made-up routing, and refuses another formula."""
    config = model.config.get_text_config()
    known = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(config, name, None) for name in known)), 0)
    cause = None
    try:
        with unrecorded(), torch.no_grad(), torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            logits = (3 * torch.randn(2, 6, experts, generator=generator)).unbind()
            mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
            output = _without_layers(model, logits, mask)
            balance = Balance(
                float(output.loss / output.aux_loss), experts, config.num_experts_per_tok
            )
            sums = balance.sums(logits, mask)
            if torch.allclose(balance.slopes(sums) @ sums[1], output.aux_loss):
                return balance
    except Exception as error:  # Whatever a model makes of the stand-ins.
        cause = error
    raise ShardingError(
        f"{type(model).__name__} has an auxiliary loss that a pipeline cannot put together from "
        f"its stages and micro-batches. Pass {SWITCH}=False, or use a mesh without 'pp'."
    ) from cause


def _without_layers(model: Any, logits: Sequence[Tensor], mask: Tensor) -> Any:
    """The output of a twin whose routers give `logits`, and whose main loss is zero."""
    twin, hidden = copy.copy(model), torch.zeros(*mask.shape, 1)
    parts = {model.base_model: _Returning(_Result(hidden, tuple(logits)))}
    parts[model.get_output_embeddings()] = _Returning(hidden)
    vars(twin)["_modules"] = {n: parts.get(child, child) for n, child in children_of(model).items()}
    twin.loss_function = lambda *args, **kwargs: torch.zeros(())
    inputs = {"input_ids": mask, "attention_mask": mask, "labels": mask, SWITCH: True}
    return type(model).forward(twin, **inputs, return_dict=True)


@final
class _Returning(nn.Module):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.result


@final
class _Result:
    """A base model's output, in which all else is None."""

    def __init__(self, hidden: Tensor, logits: tuple[Tensor, ...]) -> None:
        self.last_hidden_state, self.router_logits = hidden, logits

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]


class WithTerm(torch.autograd.Function):
    """A stage's result, whose backward pass also differentiates a term of the loss."""

    apply: ClassVar[Any]

    @staticmethod
    def forward(ctx: Any, result: Tensor, term: Tensor) -> Tensor:
        ctx.one = torch.ones_like(term)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, ctx.one
