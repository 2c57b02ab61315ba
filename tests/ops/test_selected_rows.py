import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops
from tests.ops.rules import normal


def selected(rows, device):
    rows = torch.tensor(rows, dtype=torch.int64, device=device)
    return ops.SelectedRows(rows, normal(len(rows), 3).to(device).requires_grad_(), 9)


def dense(sparse):
    return sparse.values.new_zeros(sparse.height, 3).index_add(0, sparse.rows, sparse.values)


@pytest.mark.parametrize("rows", [[7, 0, 7, 4, 0, 7], [8], []], ids=str)
def test_merge_and_the_adds(rows, device):
    a, b, base = selected(rows, device), selected([4, 5], device), normal(9, 3).to(device)
    merged = a.merge()
    assert merged.rows.tolist() == sorted(set(rows))
    assert a.add(b).rows.tolist() == [*rows, 4, 5]
    assert_close([dense(merged), a.to_dense(), dense(a.add(b))], [dense(a), dense(a), dense(a) + dense(b)])
    assert_close(a.add_dense(base), base + dense(a))
    with torch.no_grad():
        assert_close(a.add_into(base.clone(), -0.5), base - 0.5 * dense(a))


def test_gradcheck_and_compile(device):
    a, b = selected([7, 0, 7], device), selected([0, 2], device)

    def function(u, v, base):
        return ops.SelectedRows(a.rows, u, 9).add(ops.SelectedRows(b.rows, v, 9)).merge().add_dense(base)

    args = a.values, b.values, normal(9, 3).to(device).requires_grad_()
    assert torch.autograd.gradcheck(function, args, fast_mode=True)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(*args), function(*args))


@pytest.mark.parametrize("row", [-1, 9])
def test_a_row_outside_the_height_is_an_error(row, device):
    for use in (lambda a: a.merge().values, lambda a: a.to_dense()):
        with pytest.raises(RuntimeError, match=r"index -?\d is outside"):  # noqa: PT012
            use(selected([2, row], device)).cpu()
            ops.raise_faults()


def test_unequal_shapes_and_lost_gradients_are_errors():
    a = selected([1], "cpu")
    with pytest.raises(RuntimeError, match=r"\[9, 3\] and \[8, 3\]"):
        a.add(a._replace(height=8))
    with pytest.raises(RuntimeError, match="use add_dense"):
        a.add_into(normal(9, 3))
