"""Every op, module and matrix method as a function of tensors, for test_modes.py."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from nerv_torch import Matrix, nn, ops
from tests.ops.rules import all_cases, normal


@dataclass
class Subject:
    name: str
    function: Callable
    """Positional arguments -> tensors. It changes none of its arguments."""
    arguments: Callable
    """() -> arguments on the CPU, with float64 for floats."""
    differentiable: bool = True
    writes: bool = False
    """Whether it fills a given tensor, which no transform can follow."""


def from_case(case):
    def arguments():
        return case.arguments(*(case.shapes or [(4, 3)])[0])

    def with_out(*args):
        outs = [torch.zeros_like(result) for result in tree_leaves(case(*args))]
        case(*args, out=outs[0] if len(outs) == 1 else tuple(outs))
        return outs

    yield Subject(case.id, case, arguments, case.differentiable)
    yield Subject(f"{case.id}-out", with_out, arguments, case.differentiable, writes=True)


def given(*shapes):
    """Arguments: a tuple is the shape of random floats, and a list is a tensor's values."""
    return lambda: [
        normal(*s) if isinstance(s, tuple) else torch.tensor(s) if isinstance(s, list) else s for s in shapes
    ]


def from_module(name, make, *shapes):
    """Its parameters are the last arguments."""
    with torch.random.fork_rng([]):
        module = make().double().eval()
    state = module.state_dict()

    def function(*args):
        for key, value in zip(state, args[len(shapes) :], strict=True):  # functional_call refuses jit.trace
            path, _, name = key.rpartition(".")
            owner = module.get_submodule(path)
            (owner._parameters if name in owner._parameters else owner._buffers)[name] = value
        return module(*args[: len(shapes)])

    return Subject(
        name, function, lambda: [*given(*shapes)(), *(value + torch.rand_like(value) for value in state.values())]
    )


def from_method(name, *shapes, **options):
    def function(own, *args):
        matrix = Matrix.wrap(own.clone())
        results = tree_leaves(getattr(matrix, name)(*args))
        return [result.tensor for result in (*results, matrix) if result is not None]

    return Subject(f"Matrix.{name}", function, given(*shapes), writes=True, **options)


def updating(function, *shapes):
    """For an op that changes its arguments."""

    def on_copies(*args):
        copies = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
        function(*copies)
        return [copy for copy in copies if isinstance(copy, torch.Tensor)]

    return Subject(function.__name__, on_copies, given(*shapes), writes=True)


def lstm(x, w_ih, w_hh, bias, h0, c0, peepholes, w_proj, lengths, reset):
    options = {"peepholes": peepholes, "w_proj": w_proj, "cell_clip": 0.8, "reverse": True}
    return ops.recurrent.lstm(x, w_ih, w_hh, bias, h0, c0, lengths=lengths, reset=reset, **options)


def gru(*args):
    return ops.recurrent.gru(*args, reset_after=False, origin_mode=True)


def rnn(x, w_hh, reset):
    return ops.recurrent.rnn(x, None, w_hh, activation="identity", reset=reset)


class TanhCell(torch.nn.Module):
    """Torch's own cells add in place, which is wrong for an input of a wrapper subclass even without a Scan."""

    def __init__(self):
        super().__init__()
        self.input, self.hidden = torch.nn.Linear(2, 3), torch.nn.Linear(3, 3, bias=False)

    def forward(self, x, h):
        return torch.tanh(self.input(x) + self.hidden(h))


M, IMAGE, OFFSETS, STEPS = (3, 4), (2, 2, 4, 4), [0, 1, 3], (3, 2, 2)
RESET, RULE = [[True, False], [False, True], [False, True]], [0.5, 0.25, 0.75, 2.0]
LABELS, TAGS, CRF = ([[1, 2], [2, 1]], [3, 2], [2, 1]), [[0, 1], [1, 1], [1, 0]], ((3, 2), (4, 2), OFFSETS)

SUBJECTS = [
    *(subject for case in all_cases() for subject in from_case(case)),
    Subject("act_grad", ops.act_grad, given(M, M, "tanh")),
    Subject("dropout", ops.dropout, given(M, 0.5, [1, 2])),
    Subject("offsets_of", ops.offsets_of, given([1, 2]), differentiable=False),
    Subject("SelectedRows", lambda *args: ops.SelectedRows(*args).merge().to_dense(), given([2, 0, 2], M, 4)),
    Subject("lstm", lstm, given(STEPS, (12, 2), (12, 2), (12,), (2, 2), (2, 3), (3, 3), (2, 3), [3, 2], RESET)),
    Subject("gru", gru, given(STEPS, (9, 2), (9, 3), (9,), (9,), (2, 3))),
    Subject("rnn", rnn, given(STEPS, (2, 2), RESET)),
    Subject("fbank", lambda *args: ops.fbank(*args, sample_rate=1000, num_bins=3), given((2, 36), [36, 30])),
    Subject("mfcc", lambda audio: ops.mfcc(audio, sample_rate=1000, num_ceps=2, num_bins=3), given((2, 36))),
    Subject("ctc_loss", ops.ctc_loss, given((3, 2, 3), *LABELS)),
    Subject("ctc_loss_with_grad", ops.ctc_loss_with_grad, given((3, 2, 3), *LABELS), differentiable=False),
    Subject("ctc_align", ops.ctc_align, given((3, 2, 3), *LABELS), differentiable=False),
    Subject("crf_loss", ops.crf_loss, given(CRF[0], [0, 1, 1], *CRF[1:])),
    Subject("crf_loss_with_grad", ops.crf_loss_with_grad, given(CRF[0], [0, 1, 1], *CRF[1:]), differentiable=False),
    Subject("crf_marginals", ops.crf_marginals, given(*CRF), differentiable=False),
    Subject("crf_decode", ops.crf_decode, given(*CRF), differentiable=False),
    Subject("transducer_loss", ops.transducer_loss, given((2, 3, 3, 4), *LABELS)),
    Subject(
        "transducer_loss_with_grad", ops.transducer_loss_with_grad, given((2, 3, 3, 4), *LABELS), differentiable=False
    ),
    Subject("joiner_loss", ops.joiner_loss, given((2, 3, 2), (2, 3, 2), (4, 2), (4,), *LABELS)),
    Subject("sequence2batch_with_order", ops.sequence2batch_with_order, given(M, OFFSETS)),
    Subject("row_conv", ops.row_conv, given(M, (2, 4), OFFSETS)),
    Subject("selective_fc", ops.selective_fc, given(M, [[0, 4], [2, -1], [2, 2]], (5, 4), (5,))),
    Subject("hsigmoid_loss", ops.hsigmoid_loss, given(M, [0, 4, 2], (4, 4), (4,))),
    Subject("hsigmoid_log_probs", ops.hsigmoid_log_probs, given(M, (4, 4), (4,))),
    updating(ops.momentum_update, M, M, M, RULE),
    updating(ops.update_rows, M, [2, 0, 2], M, RULE),
    updating(ops.update_select_rows, M, M, [2, 0, 2], 0.5, 0.25),
    from_module("LSTM", lambda: nn.LSTM(2, 3, 2, bidirectional=True), STEPS),
    from_module("LSTM-peepholes", lambda: nn.LSTM(2, 3, peepholes=True), STEPS),
    from_module("GRU", lambda: nn.GRU(2, 3), STEPS, (1, 2, 3)),
    from_module("GRU-lengths", lambda: nn.GRU(2, 3), STEPS, None, [1, 3], RESET),
    from_module("RNN", lambda: nn.RNN(2, 3), (3, 2)),
    from_module("Scan", lambda: nn.Scan(TanhCell()), STEPS, (2, 3)),
    from_module("CTCLoss", nn.CTCLoss, (3, 2, 3), *LABELS),
    from_module("CRF", lambda: nn.CRF(2), STEPS, TAGS, RESET),
    from_module("Activation", lambda: nn.Activation("tanh"), IMAGE),
    from_module("BatchNorm", lambda: nn.BatchNorm(2), IMAGE, [True, False]),
    from_module("CrossMapNorm", lambda: nn.CrossMapNorm(3, 0.1), IMAGE),
    from_module("Maxout", lambda: nn.Maxout(2), IMAGE),
    from_module("ContextProjection", lambda: nn.ContextProjection(4, -1, 3, True), M, OFFSETS),
    from_module("SequencePool", nn.SequencePool, M, OFFSETS),
    from_module("SequenceSoftmax", nn.SequenceSoftmax, M, OFFSETS),
    *(from_method(name, M) for name in ("trans", "rowsum", "colsum", "rowmax", "rowmax_idx", "diagonalize")),
    *(
        from_method(name, M, M)
        for name in ("sigmoid", "tanh", "relu", "softmax", "colsame", "prefixsum_row", "log_elem")
    ),
    *(from_method(name, M, M, M) for name in ("mul_elem", "sigmoid_grad", "tanh_grad", "relu_grad")),
    from_method("add", M, M, M, 0.5, 2.0),
    from_method("mul", M, (3, 2), (2, 4), 0.5, 2.0),
    from_method("add_row", M, (1, 4), 0.5),
    from_method("clip", M, -0.5, 0.5),
    from_method("thres_mask", M, M, 0.1, 1.0, 2.0),
    from_method("scale_rows_by_row", M, (1, 4)),
    from_method("scale_rows_by_col", M, (3, 1)),
    from_method("set_values_by_mask", M, [[1], [0], [1]], 2.0),
    from_method("decompress", [[1], [0], [1]], 2, differentiable=False),
    from_method("expand_frm", (3, 6), (3, 2), 1, OFFSETS),
    from_method("rearrange_frm", M, M, 2),
    from_method("update_select_rows", M, M, [2, 0, 2], 0.5, 0.25),
    from_method("copy_from", M, M),
    from_method("copy_rows_by_idx", M, M, [2, 0, 2]),
]
