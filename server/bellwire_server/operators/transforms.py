"""The value transform h (Pohlen et al. 2018), and the mix of extrinsic and intrinsic values."""

from torch import Tensor

EPSILON = 1e-3


def h(z: Tensor, epsilon: float = EPSILON) -> Tensor:
    """sign(z) (√(|z| + 1) − 1) + εz, in a form that does not cancel near zero."""
    return z * (1 / ((z.abs() + 1).sqrt() + 1) + epsilon)


def h_inverse(y: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Returns the z for which h(z) = y.

    It solves a quadratic in u = √(|z| + 1) − 1, by the form of the root that does not cancel near zero.
    """
    b = 1 + 2 * epsilon
    u = 2 * y.abs() / (b + (b * b + 4 * epsilon * y.abs()).sqrt())
    return y.sign() * u * (u + 2)


def mix(values: Tensor, beta: Tensor | float | None) -> Tensor:
    """Q^e + β Q^i from the halves of the last dimension, unless β is None. Values are in reward units."""
    if beta is None:
        return values
    extrinsic, intrinsic = values.chunk(2, -1)
    return extrinsic + beta * intrinsic
