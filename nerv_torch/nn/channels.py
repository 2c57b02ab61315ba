"""Modules over batches `[N, C, ...]`."""

import torch
from torch import Tensor

from .. import ops
from ..ops.activation import activation_code


class Activation(torch.nn.Module):
    """The function that `ops.ACTIVATIONS` has under `name`. It takes a tensor of any shape, and keeps that shape."""

    def __init__(self, name: str) -> None:
        super().__init__()
        activation_code(name)
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            values, offsets = ops.from_jagged(x)
            return ops.to_jagged(self.forward(values), offsets)
        return ops.bias_act(x if x.dim() == 2 else x.reshape(1, x.numel()), None, self.name).view(x.shape)

    def extra_repr(self) -> str:
        return repr(self.name)


class Maxout(torch.nn.Module):
    """The maximum over each run of `groups` adjacent channels: from `[N, C, ...]` to `[N, C / groups, ...]`."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        return ops.maxout(x, self.groups)

    def extra_repr(self) -> str:
        return f"groups={self.groups}"


class CrossMapNorm(torch.nn.Module):
    """`torch.nn.LocalResponseNorm` of `[N, C, ...]`, except that `alpha` is not divided by `size`.

    Channel `c` becomes `x_c (1 + alpha sum x_j^2)^-beta`, where the sum is over the `size` channels around it.
    """

    def __init__(self, size: int = 5, alpha: float = 1e-4, beta: float = 0.75) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        return ops.cross_map_norm(x, self.size, self.alpha, self.beta)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}"


class BatchNorm(torch.nn.Module):
    """Batch normalisation with Paddle's conventions. `forward(x, mask=None)` gives a tensor like `x [N, C, ...]`.

    A sample whose `mask` (bool `[N]`) is False is left out of the statistics, and comes out as zeros.

    Args:
        channels: C.
        momentum: the share of the running statistics that a step keeps, so 1 minus torch's momentum.
        epsilon: is added to the variance.
        device, dtype: those of the parameters `scale` and `bias`, and of the buffers `mean` and `variance`.
    """

    mean: Tensor
    variance: Tensor

    def __init__(
        self,
        channels: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.momentum, self.epsilon = momentum, epsilon
        ones = torch.ones(channels, device=device, dtype=dtype)
        self.scale, self.bias = torch.nn.Parameter(ones.clone()), torch.nn.Parameter(torch.zeros_like(ones))
        self.register_buffer("mean", torch.zeros_like(ones))
        self.register_buffer("variance", ones)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return ops.batch_norm(
            x,
            self.mean,
            self.variance,
            self.scale,
            self.bias,
            training=self.training,
            momentum=self.momentum,
            epsilon=self.epsilon,
            mask=mask,
        )

    def extra_repr(self) -> str:
        return f"{len(self.mean)}, momentum={self.momentum}, epsilon={self.epsilon}"
