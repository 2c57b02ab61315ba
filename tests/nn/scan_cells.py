"""Cells as users write them, and the float64 loop that Scan must equal."""

import torch
from torch import nn
from torch.nn import functional as F


class Gated(nn.Module):
    """`formula(gates, *states)` on `W x + U h`."""

    def __init__(self, formula, gates, states, width):
        super().__init__()
        self.formula, self.widths = formula, [width] * states
        self.w, self.u = nn.Linear(5, gates * width), nn.Linear(width, gates * width, bias=False)

    def forward(self, x, state):
        return self.formula(self.w(x) + self.u(state[0]), *state)


def light_gru(gates, h):
    z, k = gates.chunk(2, -1)
    return (z.sigmoid() * h + (1 - z.sigmoid()) * k.relu(),)


def exponential_lstm(gates, h, c, n, m):
    i, f, g, o = gates.chunk(4, -1)
    f = F.logsigmoid(f) + m
    m = torch.maximum(i, f)
    i, f = (i - m).exp(), (f - m).exp()
    c, n = f * c + i * g.tanh(), f * n + i
    return o.sigmoid() * c / n, c, n, m


class LayerNormLSTM(nn.Module):
    """That of torchaudio's transducer predictor."""

    def __init__(self, width):
        super().__init__()
        self.widths, self.w, self.u = [width] * 2, nn.Linear(5, 4 * width), nn.Linear(width, 4 * width, bias=False)
        self.of_gates, self.of_cell = nn.LayerNorm(4 * width), nn.LayerNorm(width)
        for parameter in [*self.of_gates.parameters(), *self.of_cell.parameters()]:
            nn.init.uniform_(parameter, 0.2, 1)

    def forward(self, x, state):
        i, f, g, o = self.of_gates(self.w(x) + self.u(state[0])).chunk(4, 1)
        c = self.of_cell(f.sigmoid() * state[1] + i.sigmoid() * g.tanh())
        return o.sigmoid() * c.tanh(), c


class Projected(nn.Module):
    """An LSTM with a peephole and an RMS norm before its projection, which takes its input by concatenation."""

    def __init__(self, width):
        super().__init__()
        self.widths = [width // 2, width]
        self.gates, self.project = nn.Linear(5 + width // 2, 4 * width), nn.Linear(width, width // 2)
        self.peephole, self.norm = nn.Parameter(torch.randn(width) / 2), nn.RMSNorm(width, eps=0.1)

    def forward(self, x, state):
        i, f, g, o = self.gates(torch.cat([x, state[0]], 1)).view(len(x), 4, -1).unbind(1)
        c = torch.sigmoid(f + self.peephole * state[1]) * state[1] + i.sigmoid() * g.tanh()
        return self.project(self.norm(o.sigmoid() * c.tanh())).tanh(), c


class ResetBeforeGRU(nn.Module):
    """With a weight for each gate, and the same dropout mask at every step."""

    def __init__(self, width):
        super().__init__()
        self.widths, self.w = [width], nn.Linear(5, 3 * width)
        self.u_r, self.u_z, self.u_k = (nn.Parameter(torch.randn(width, width) / width**0.5) for _ in range(3))

    def forward(self, x, state, mask):
        (h,), (x_r, x_z, x_k) = state, self.w(x).chunk(3, 1)
        dropped = h * mask
        r, z = torch.sigmoid(x_r + dropped @ self.u_r), torch.sigmoid(x_z + dropped @ self.u_z)
        return (torch.lerp(h, torch.tanh(x_k + (r * h) @ self.u_k), z),)


class Leaky(nn.Module):
    """No GEMM with the state, one trained number, and a time step in the input's last column."""

    def __init__(self, width):
        super().__init__()
        self.widths, self.w = [width], nn.Linear(4, width)
        self.decay, self.gain = nn.Parameter(torch.rand(width)), nn.Parameter(torch.tensor(0.7))

    def forward(self, x, state):
        kept = state[0] * torch.exp(-F.softplus(self.decay) * x[:, -1:].abs())
        return (F.gelu(kept + self.w(x[:, :-1])) * self.gain,)


class Joined(nn.Module):
    """Keeps two states side by side in one tensor, and works in place."""

    def __init__(self, width):
        super().__init__()
        self.widths, self.w, self.u = [2 * width], nn.Linear(5, 2 * width), nn.Linear(2 * width, 2 * width)

    def forward(self, x, state):
        (position, speed), (push, damping) = state[0].chunk(2, 1), (self.w(x) + self.u(state[0])).chunk(2, 1)
        speed = speed * damping.sigmoid()
        speed += 0.1 * (push.tanh() - position)
        return (torch.cat([position + 0.1 * speed, speed], 1),)


def stock(kind, states):
    def make(width):
        cell = kind(5, width)
        cell.widths = [width] * states
        return cell

    return make


CELLS = {
    "light_gru": lambda width: Gated(light_gru, 2, 1, width),
    "exponential_lstm": lambda width: Gated(exponential_lstm, 4, 4, width),
    "layer_norm_lstm": LayerNormLSTM,
    "projected": Projected,
    "reset_before_gru": ResetBeforeGRU,
    "leaky": Leaky,
    "joined": Joined,
    "lstm": stock(nn.LSTMCell, 2),
    "gru": stock(nn.GRUCell, 1),
}


def one_by_one(cell, x, state, lengths, reset, static, reverse):
    """Each stream alone, over its own steps."""
    steps, batch = x.shape[:2]
    single = torch.is_tensor(state)
    outputs, finals = [], []
    for b in range(batch):
        length = steps if lengths is None else int(lengths[b])
        own = [tensor[b : b + 1] for tensor in ([state] if single else state)]
        y = [torch.zeros_like(own[0])] * steps
        for t in reversed(range(length)) if reverse else range(length):
            if reset is not None and t + reverse < length and reset[t + reverse, b]:
                own = list(map(torch.zeros_like, own))
            own = cell(x[t, b : b + 1], own[0] if single else tuple(own), *(tensor[b : b + 1] for tensor in static))
            own = [own] if single else own
            y[t] = own[0]
        outputs.append(torch.stack(y))
        finals.append(own)
    return torch.cat(outputs, 1), [torch.cat(parts) for parts in zip(*finals, strict=True)]
