"""What turns a kernel into an op: a functional form, a fake kernel, an autograd formula and `out=`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import kernel, library
from ._modes import check_one_device, in_forward_ad, is_ordinary, refuse_tangents
from ._torch_private import any_requires_grad, below_autograd, bump_versions, eager, in_torch_func, is_batched_gradient

Needs = Sequence[bool]

_is_compiling = torch.compiler.is_compiling
_is_dynamo = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled


def mark_written(name: str, *tensors: Tensor) -> None:
    """Tells autograd that a kernel is about to write into these tensors, or raises if it must not."""
    for tensor in tensors:
        if tensor.requires_grad and _is_grad_enabled():
            raise RuntimeError(f"{name}: cannot write into a tensor that requires grad; use torch.no_grad()")
    if not _is_dynamo():
        bump_versions(tensors)


def beside(x: Tensor, other: Tensor) -> Tensor:
    """`other`, in a dtype that kernels take beside `x`. Only autocast, which mixes dtypes, ever needs a conversion."""
    if other.dtype is not x.dtype and other.dtype.itemsize == 2 and torch.is_autocast_enabled(x.device.type):
        return other.float() if other.is_floating_point() else other
    return other


def sum_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which kernels add up `x`: that of losses, of weights' gradients and of what is saved."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def like(x: Tensor, *_: Any) -> Tensor:
    """The output of an op whose result has the shape and dtype of its first argument."""
    return torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)


class Op:
    """`torch.ops.nerv.<name>`, and a quicker way to the same from Python.

    `allocate(*args)` makes the outputs and `write(*args, *outputs)` fills them. By default `write` is the kernel
    `<name>_out`, declared here with the same arguments followed by `outputs`. Only the first output has a gradient.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        allocate: Callable[..., Any],
        *,
        outputs: Sequence[str] = ("out",),
        write: Callable[..., None] | None = None,
        differentiable: bool = True,
    ) -> None:
        self.name, self.differentiable, self._allocate = name, differentiable, allocate
        written = (f"Tensor({alias}!) {output}" for alias, output in zip("abcdefgh", outputs, strict=False))
        self.write = write or kernel(name, ", ".join([re.sub(r"=[^,]*", "", arguments), *written]))
        self._write = eager(self.write)
        self._keep: Callable[..., tuple[Any, ...]] = lambda *_: ()
        self._backward: Callable[..., tuple[Tensor | None, ...]] = self._no_backward
        self._function: Any = type(name, (_Recorded,), {})

        returns = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
        library.define(f"{name}({arguments}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.functional = getattr(torch.ops.nerv, name).default
        # The dispatcher leaves out trailing arguments that have their default values.
        defaults = [ast.literal_eval(argument.partition("=")[2] or "None") for argument in arguments.split(",")]
        for key, body in {
            "CompositeExplicitAutograd": self._run,
            "Meta": self._run_on_meta,
            "Autograd": self._record,
        }.items():
            library.impl(self.functional, lambda *args, body=body: body((*args, *defaults[len(args) :])), key)

    def gradient(self, keep: Callable[..., tuple[Any, ...]] = lambda *_: ()) -> Callable[[Callable[..., Any]], None]:
        """Decorates the formula `backward(needs, err, *kept)`, where `kept = keep(*args, *outputs)`.

        It returns the gradients of the leading arguments; `needs[i]` tells whether that of argument i is wanted.
        """

        def register(backward: Callable[..., Any]) -> None:
            self._keep, self._backward = keep, backward

        return register

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if out is not None:
            outputs = (out,) if isinstance(out, Tensor) else tuple(out)
            both = args + outputs
            # Dynamo cannot trace torch's quick test, which spares most calls the checks one by one.
            if _is_dynamo() or any_requires_grad(*both) or in_forward_ad():
                self._check_out(args, outputs)
                self.write(*both)
            else:
                bump_versions(outputs)
                self._write(*both)
            return out
        if _is_compiling() or not is_ordinary(args):
            return self.functional(*args)
        if any_requires_grad(*args) and self.differentiable and _is_grad_enabled():
            return self._function.apply(self, self._run, *args)
        return self._run(args)

    def _check_out(self, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        if _is_grad_enabled() and self.differentiable and any(getattr(arg, "requires_grad", False) for arg in args):
            raise RuntimeError(f"{self.name}: out= records no gradient, but an argument requires grad")
        refuse_tangents(self.name, *(args if self.differentiable else ()), *outputs)
        mark_written(self.name, *outputs)

    # The methods below take the arguments as one tuple: each `*args` would add a twentieth to a small call.

    def _outputs(self, args: tuple[Any, ...]) -> Any:
        try:
            return self._allocate(*args)
        except AttributeError as error:
            kinds = ", ".join(type(arg).__name__ for arg in args)
            raise TypeError(f"{self.name}: matrices, indices and offsets must be tensors; got ({kinds})") from error
        except (IndexError, ValueError, ArithmeticError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            shown = (f"{arg.dtype}{list(arg.shape)}"[6:] if isinstance(arg, Tensor) else repr(arg) for arg in args)
            raise RuntimeError(f"{self.name}: there is no result for the arguments ({', '.join(shown)})") from error

    def _run(self, args: tuple[Any, ...]) -> Any:
        result = self._outputs(args)
        try:
            self._write(*args + (result if type(result) is tuple else (result,)))
        except RuntimeError:
            if any(isinstance(arg, Tensor) and is_batched_gradient(arg) for arg in args):
                return self.functional(*args)  # Torch can loop over the batch only for an op that returns its result.
            raise
        return result

    def _run_on_meta(self, args: tuple[Any, ...]) -> Any:
        check_one_device(self.name, args)
        return self._outputs(args)

    def _record(self, args: tuple[Any, ...]) -> Any:
        # Only tracers, tensor subclasses and the outer levels of torch.func need to see the functional op again.
        run = self._run if is_ordinary(args) or below_autograd is None else self._run_below_autograd
        if self.differentiable:
            refuse_tangents(self.name, *args)
            if _is_grad_enabled() and any_requires_grad(*args):
                if in_torch_func():
                    raise NotImplementedError(f"torch.func cannot differentiate {self.name}; use torch.autograd.grad")
                return self._function.apply(self, run, *args)
        return run(args)

    def _run_below_autograd(self, args: tuple[Any, ...]) -> Any:
        with below_autograd():
            return self.functional(*args)

    def _no_backward(self, *_: Any) -> tuple[Tensor | None, ...]:
        raise RuntimeError(f"{self.name} has no derivative; for higher derivatives, use PyTorch's own ops")


class _Recorded(torch.autograd.Function):
    """An Op's node in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, op: Op, run: Callable[..., Any], *args: Any) -> Any:
        result = run(args)
        outputs = result if type(result) is tuple else (result,)
        kept = op._keep(*args, *outputs)
        ctx.save_for_backward(*[item if isinstance(item, Tensor) else None for item in kept])
        ctx.op, ctx.plain = op, [None if isinstance(item, Tensor) else item for item in kept]
        if len(outputs) > 1:
            ctx.mark_non_differentiable(*outputs[1:])
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, err: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        kept = [plain if saved is None else saved for saved, plain in zip(ctx.saved_tensors, ctx.plain, strict=True)]
        grads = () if err is None else ctx.op._backward(needs, err, *kept)
        return (None, None, *grads, *[None] * (len(needs) - len(grads)))
