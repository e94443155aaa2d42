"""Kernels for bilinear sampling. See `backends.sampler` for the terms.

Each kernel is its own backward pass if it gets a `grad_table`. `output` then holds the output's
gradient, which is added atomically to the cells that the forward pass read.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _start_bags(output: tensor, mask: tensor, scale: tensor, BACKWARD: constexpr) -> tl.tuple:
    """Return the bags' initial sums or their gradient, and the mask of bags that matter."""
    if BACKWARD:
        total = tl.load(output, mask, 0.0).to(tl.float32) * scale
        # Padded RoIs have no gradient, and atomics are the slowest part.
        mask &= tl.max((total != 0).to(tl.int32), 1)[:, None] > 0
    else:
        total = tl.zeros(mask.shape, tl.float32)
    return total, mask


@triton.jit
def _visit_point(
    table: tensor,
    grad_table: tensor,
    layout: tl.tuple,
    y: tensor,
    x: tensor,
    total: tensor,
    mask: tensor,
    CELL_STRIDE: constexpr,
    COORDINATE_GRAD: constexpr,
) -> tl.tuple:
    """Read or write one point of each bag. Returns `total` and the gradients of `y` and `x`."""
    channel, first_cell, height, width = layout
    top, left = tl.floor(y), tl.floor(x)
    slope_y, slope_x = tl.zeros(total.shape, tl.float32), tl.zeros(total.shape, tl.float32)
    for corner in tl.static_range(4):
        row, column = top + corner // 2, left + corner % 2
        weight_y, weight_x = 1 - tl.abs(y - row), 1 - tl.abs(x - column)
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        cell = first_cell + row.to(tl.int32) * width + column.to(tl.int32)
        offset = cell[:, None] * CELL_STRIDE + channel
        weight = tl.where(is_inside, weight_y * weight_x, 0.0)[:, None]
        if grad_table is None:
            total += weight * tl.load(table + offset, mask & (weight != 0), 0.0).to(tl.float32)
        else:
            tl.atomic_add(grad_table + offset, weight * total, mask & (weight != 0), sem="relaxed")
            if COORDINATE_GRAD:
                value = tl.load(table + offset, mask & is_inside[:, None], 0.0).to(tl.float32)
                slope_y += value * (weight_x * (corner // 2 * 2 - 1))[:, None]
                slope_x += value * (weight_y * (corner % 2 * 2 - 1))[:, None]
    return total, tl.sum(slope_y * total, 1), tl.sum(slope_x * total, 1)


@triton.jit(do_not_specialize=["bag_count", "bags_per_group"])
def sample_kernel(
    table: tensor,
    output: tensor,
    grad_table: tensor,
    grad_ys: tensor,
    grad_xs: tensor,
    ys: tensor,
    xs: tensor,
    layouts: tensor,
    bag_count: tensor,
    bags_per_group: tensor,
    scale: tensor,
    POINTS: constexpr,
    PLANES: constexpr,
    CHANNELS: constexpr,
    BLOCK_BAGS: constexpr,
    BLOCK_CHANNELS: constexpr,
) -> None:
    """`Sampler.sample`. `layouts` has each group's first cell, height and width."""
    bag = tl.program_id(0) * BLOCK_BAGS + tl.arange(0, BLOCK_BAGS)
    in_range = bag < bag_count
    entry = layouts + (bag // bags_per_group) * 3
    first_cell = tl.load(entry, in_range, 0)
    height = tl.load(entry + 1, in_range, 0).to(tl.int32)
    width = tl.load(entry + 2, in_range, 0).to(tl.int32)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    output += bag.to(tl.int64)[:, None] * CHANNELS + channel
    output_mask = in_range[:, None] & (channel < CHANNELS)
    total, mask = _start_bags(output, output_mask, scale, grad_table is not None)
    for point in range(POINTS):
        index = bag * POINTS + point
        y, x = tl.load(ys + index, in_range, 0.0), tl.load(xs + index, in_range, 0.0)
        layout = channel + point % PLANES * CHANNELS, first_cell, height, width
        total, grad_y, grad_x = _visit_point(
            table, grad_table, layout, y, x, total, mask, PLANES * CHANNELS, grad_ys is not None
        )
        if grad_ys is not None:
            tl.store(grad_ys + index, grad_y, in_range)
            tl.store(grad_xs + index, grad_x, in_range)
    if grad_table is None:
        tl.store(output, total * scale, output_mask)


@triton.jit
def _split_side(side: tensor, BINS: constexpr) -> tl.tuple:
    """Return a RoI's start, bin size and points in a bin, from its two coordinates on one axis."""
    start = tl.load(side) - 0.5
    bin_size = tl.div_rn(tl.load(side + 2) - 0.5 - start, BINS * 1.0)
    # The bound ends the loop for a box that is not finite.
    point_count = tl.where((bin_size > 0) & (bin_size < 4096), tl.ceil(bin_size), 1.0)
    return start, bin_size, point_count


@triton.jit
def _apply_edge_rule(coordinate: tensor, extent: tensor) -> tensor:
    nearest = tl.minimum(tl.maximum(coordinate, 0.0), extent - 1)
    return tl.where((coordinate >= -1) & (coordinate <= extent), nearest, -2.0)


@triton.jit
def adaptive_pool_kernel(
    table: tensor,
    output: tensor,
    grad_table: tensor,
    boxes: tensor,
    extents: tensor,
    layouts: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    CHANNELS: constexpr,
    BLOCK_BAGS: constexpr,
    BLOCK_CHANNELS: constexpr,
) -> None:
    """`Sampler.pool_adaptively`. A program has some bins of one RoI, and each bin is a bag."""
    roi, bag = tl.program_id(0), tl.program_id(1) * BLOCK_BAGS + tl.arange(0, BLOCK_BAGS)
    left, bin_width, column_count = _split_side(boxes + roi * 4, COLUMNS)
    top, bin_height, row_count = _split_side(boxes + roi * 4 + 1, ROWS)
    extent_y = tl.load(extents + roi * 2).to(tl.float32)
    extent_x = tl.load(extents + roi * 2 + 1).to(tl.float32)
    channel, entry = tl.arange(0, BLOCK_CHANNELS)[None, :], layouts + roi * 3
    height, width = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    layout = channel, tl.load(entry), height, width
    output += (roi.to(tl.int64) * (ROWS * COLUMNS) + bag)[:, None] * CHANNELS + channel
    output_mask = (bag < ROWS * COLUMNS)[:, None] & (channel < CHANNELS)
    scale = 1 / (row_count * column_count)
    total, mask = _start_bags(output, output_mask, scale, grad_table is not None)
    row = 0
    while row < row_count:
        y = top + (bag // COLUMNS + (row + 0.5) / row_count) * bin_height
        y, column = _apply_edge_rule(y, extent_y), 0
        while column < column_count:
            x = left + (bag % COLUMNS + (column + 0.5) / column_count) * bin_width
            x = _apply_edge_rule(x, extent_x)
            total = _visit_point(table, grad_table, layout, y, x, total, mask, CHANNELS, False)[0]
            column += 1
        row += 1
    if grad_table is None:
        tl.store(output, total * scale, output_mask)
