"""The recurrent cells as plain loops, with the signatures of nerv_torch.ops.recurrent. Give them float64 tensors."""

import torch
from torch.nn.functional import linear

ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu, "identity": lambda x: x}


def _unroll(step, x, w_ih, bias, states, widths, lengths, reset, reverse):
    """Runs `step(input product, *states) -> states` through time. The first state is the output."""
    steps, batch = x.shape[:2]
    states = [x.new_zeros(batch, width) if s is None else s for s, width in zip(states, widths, strict=True)]
    valid = torch.ones(steps, batch, dtype=torch.bool, device=x.device)
    if lengths is not None:
        valid = torch.arange(steps, device=x.device)[:, None] < lengths
    clear = torch.zeros_like(valid) if reset is None else reset & valid
    if reverse:  # reset[t] lies between t and t - 1, so going backwards it clears the state before step t - 1.
        clear = torch.cat([clear[1:], torch.zeros_like(clear[:1])])
    a = torch.where(valid[..., None], x, 0)
    a = a if w_ih is None else linear(a, w_ih)
    a = (a if bias is None else a + bias).unbind(0)
    outputs = [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        new = step(a[t], *[torch.where(clear[t, :, None], 0, s) for s in states])
        states = [torch.where(valid[t, :, None], n, s) for n, s in zip(new, states, strict=True)]
        outputs[t] = torch.where(valid[t, :, None], new[0], 0)
    return torch.stack(outputs), *states


def lstm(x, w_ih, w_hh, bias=None, h0=None, c0=None, *, peepholes=None, w_proj=None, cell_clip=None, lengths=None,
         reset=None, reverse=False, activations=("sigmoid", "tanh", "tanh")):  # fmt: skip
    gate, candidate, cell = (ACTIVATIONS[name] for name in activations)
    p_i, p_f, p_o = (0, 0, 0) if peepholes is None else peepholes

    def step(a, r, c):
        a_i, a_f, a_g, a_o = (a + linear(r, w_hh)).chunk(4, 1)
        c = gate(a_f + p_f * c) * c + gate(a_i + p_i * c) * candidate(a_g)
        if cell_clip is not None:
            c = c.clamp(-cell_clip, cell_clip)
        h = gate(a_o + p_o * c) * cell(c)
        return h if w_proj is None else linear(h, w_proj), c

    return _unroll(step, x, w_ih, bias, (h0, c0), (w_hh.shape[1], len(w_hh) // 4), lengths, reset, reverse)


def gru(x, w_ih, w_hh, b_ih=None, b_hh=None, h0=None, *, reset_after=True, origin_mode=False, lengths=None, reset=None,
        reverse=False, activations=("sigmoid", "tanh")):  # fmt: skip
    gate, candidate = (ACTIVATIONS[name] for name in activations)
    u_r, u_u, u_k = w_hh.chunk(3)
    b_r, b_u, b_k = (None, None, None) if b_hh is None else b_hh.chunk(3)

    def step(a, h):
        a_r, a_u, a_k = a.chunk(3, 1)
        r, u = gate(a_r + linear(h, u_r, b_r)), gate(a_u + linear(h, u_u, b_u))
        if origin_mode:
            u = 1 - u
        if reset_after:  # torch.nn.GRU
            return (u * h + (1 - u) * candidate(a_k + r * linear(h, u_k, b_k)),)
        return ((1 - u) * h + u * candidate(a_k + linear(r * h, u_k, b_k)),)

    return _unroll(step, x, w_ih, b_ih, (h0,), (w_hh.shape[1],), lengths, reset, reverse)


def rnn(x, w_ih, w_hh, bias=None, h0=None, *, activation="tanh", lengths=None, reset=None, reverse=False):
    def step(a, h):
        return (ACTIVATIONS[activation](a + linear(h, w_hh)),)

    return _unroll(step, x, w_ih, bias, (h0,), (w_hh.shape[1],), lengths, reset, reverse)
