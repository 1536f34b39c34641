"""A batched matrix product that does not need Triton."""

from torch import Tensor


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without calling `bmm` with inner size 1, in the forward or the backward pass.

    torch 2.13 sends that case to Triton on CUDA, and Triton needs a C compiler and a writable cache.
    Shapes: (..., rows, inner), (..., inner, columns) -> (..., rows, columns), with `columns` above 1.
    """
    if left.shape[-1] == 1:
        return left * right
    if left.shape[-2] == 1 and right.requires_grad:  # The gradient of `right` would be an outer product.
        return (left.mT * right).sum(-2, keepdim=True)
    return left @ right
