"""The rounding of weights to int8."""

from torch import Tensor


def compute_weight_scales(weight: Tensor) -> Tensor:
    """Return the scale of each output channel's int8 weights, at which no product saturates.

    Without VNNI, x86 adds the products of each two adjacent input channels in int16. With uint8
    inputs, two weights of one sign may therefore sum to 128 at most. Limiting that sum costs a
    fraction of a bit, where limiting each weight to 7 bits would cost a whole one.

    Args:
        weight: Tensor[C_out, C_in, ...]

    Returns:
        Tensor[C_out]
    """
    largest = weight.abs().flatten(1).amax(1)
    if weight.shape[1] % 2:  # pairs then span the kernel's taps, in an order that varies
        largest = 2 * largest
    else:
        pair_sums = weight[:, 0::2] + weight[:, 1::2]
        largest = largest.maximum(pair_sums.abs().flatten(1).amax(1))
    # Rounding adds at most 1 to a pair's sum.
    return largest.clamp(min=1e-12) / 127
