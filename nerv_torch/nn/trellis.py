"""Modules over the trellis losses."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from ..ops import crf_decode, crf_loss, crf_marginals, ctc_loss
from ..ops.trellis._arguments import Lengths, check_reduction


class CTCLoss(nn.CTCLoss):
    """`torch.nn.CTCLoss`, for logits or log-probabilities of any float dtype.

    `forward` takes scores `[T, B, V]`, targets `[B, L]` or concatenated, and the lengths `[B]` of both. It gives a
    scalar, or `[B]`. `nerv_torch.ops.ctc_loss` has the details.

    Args:
        blank: the class of the blank.
        reduction: "none", "sum", or "mean", which first divides each loss by its number of labels.
        zero_infinity: gives 0 for a target that cannot fit, and not infinity.
        norm_by_times: divides an utterance's gradient, but not its loss, by its number of frames.
    """

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False, *, norm_by_times: bool = False
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.norm_by_times = norm_by_times

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options, norm_by_times=self.norm_by_times)


class CRF(nn.Module):
    """A linear-chain conditional random field, with the methods, results and `state_dict` of pytorch-crf's class.

    Emissions are `[T, B, num_tags]`, or `[B, T, num_tags]` with `batch_first`. Tags and masks lack the last axis. A
    frame whose mask is zero is left out of its sequence, wherever it is, and its tag is not read.

    Attributes:
        start_transitions: `[num_tags]`, the score of starting with each tag.
        end_transitions: `[num_tags]`, the score of ending with it.
        transitions: `[num_tags, num_tags]`, the score from the row's tag to the column's. Minus infinity forbids it.
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        if num_tags <= 0:
            raise ValueError(f"CRF: num_tags must be positive, got {num_tags}")
        super().__init__()
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws every score uniformly from [-0.1, 0.1]."""
        for parameter in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + ", batch_first=True" * self.batch_first

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum") -> Tensor:
        """The log-likelihood of `tags`, whose negative is the loss.

        `reduction` is "none", which gives `[B]`, "sum", "mean" over sequences, or "token_mean" over frames.
        """
        check_reduction("CRF", reduction, ("none", "sum", "mean", "token_mean"))
        self._check(emissions, tags=tags, mask=mask)
        scores, live = self._time_first(emissions), self._live(mask)
        losses = crf_loss(scores, self._time_first(tags), self._parameter(), mask=live)
        if reduction == "none":
            return -losses
        if reduction == "token_mean":
            return -losses.sum() / (tags.numel() if live is None else live.sum())
        return -(losses.sum() if reduction == "sum" else losses.mean())

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The best tags of each sequence, as lists. `emissions` and `mask` are as in `forward`.

        This waits for the device, and `best_path` does not.
        """
        path = self.best_path(emissions, mask)
        sequences = (path if self.batch_first else path.t()).cpu().numpy()
        live = sequences >= 0
        tags, ends = sequences[live].tolist(), live.sum(1).cumsum().tolist()
        return [tags[begin:end] for begin, end in itertools.pairwise([0, *ends])]

    def best_path(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The best tags for `emissions` as int64, in the shape of `mask`, with -1 where that is zero."""
        self._check(emissions, mask=mask)
        return self._time_first(crf_decode(self._time_first(emissions), self._parameter(), mask=self._live(mask)))

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The probability of each tag at each frame, like `emissions`, with zeros where the mask is zero."""
        self._check(emissions, mask=mask)
        return self._time_first(crf_marginals(self._time_first(emissions), self._parameter(), mask=self._live(mask)))

    def _parameter(self) -> Tensor:
        return torch.cat([self.start_transitions[None], self.end_transitions[None], self.transitions])

    def _time_first(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.batch_first else x

    def _live(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else self._time_first(mask.bool())

    def _check(self, emissions: Tensor, **per_frame: Tensor | None) -> None:
        if emissions.dim() != 3 or emissions.shape[2] != self.num_tags:
            raise ValueError(f"CRF: expected emissions [*, *, {self.num_tags}], got {list(emissions.shape)}")
        for name, tensor in per_frame.items():
            if tensor is not None and tensor.shape != emissions.shape[:2]:
                raise ValueError(f"CRF: {name} must be {list(emissions.shape[:2])}, got {list(tensor.shape)}")
