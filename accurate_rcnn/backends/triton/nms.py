"""Greedy NMS on the device: a bit matrix of suppressions, then one program for each group."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .launch import launch_kernel
from .overlap import compute_overlaps, load_boxes

_BLOCK = 128


@triton.jit(do_not_specialize=["capacity"])
def _suppression_kernel(
    boxes: tensor,
    counts: tensor,
    bits: tensor,
    capacity: tensor,
    threshold: tensor,
    POWER: constexpr,
    WORDS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Bit j of `bits[group, i, word]` says that the better box `32 * word + j` suppresses box i."""
    group, word, first_target = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK
    count, first_box = tl.load(counts + group), group.to(tl.int64) * capacity
    if (first_target < count) & (word * 32 < first_target + BLOCK):
        target, bit = first_target + tl.arange(0, BLOCK), tl.arange(0, 32)[None, :]
        source = word * 32 + bit
        sources = load_boxes(boxes + (first_box + source) * 4, source < count)
        targets = load_boxes(boxes + (first_box + target[:, None]) * 4, target[:, None] < count)
        _, eiou = compute_overlaps(sources, targets, POWER)
        suppresses = ((eiou > threshold) & (source < target[:, None])).to(tl.int32)
        packed = tl.sum(suppresses << bit, 1)
        tl.store(bits + (first_box + target) * WORDS + word, packed, target < count)


@triton.jit(do_not_specialize=["capacity"])
def _greedy_kernel(
    bits: tensor, counts: tensor, keep_flags: tensor, capacity: tensor, WORDS: constexpr
) -> None:
    """Resolve 32 boxes at a time, as the fixed point of "kept unless a kept box suppresses it"."""
    group, bit, words = tl.program_id(0), tl.arange(0, 32), tl.arange(0, WORDS)
    count, first_box = tl.load(counts + group), group.to(tl.int64) * capacity
    kept_words, word = tl.zeros((WORDS,), tl.int32), 0
    while word * 32 < count:
        target = word * 32 + bit
        in_range = target < count
        rows = bits + (first_box + target) * WORDS
        is_earlier = in_range[:, None] & (words[None, :] < word)
        earlier = tl.load(rows[:, None] + words[None, :], is_earlier, 0)
        within_word = tl.load(rows + word, in_range, 0)
        is_suppressed = tl.max(((earlier & kept_words[None, :]) != 0).to(tl.int32), 1)
        is_candidate = (is_suppressed == 0) & in_range
        kept = tl.sum(is_candidate.to(tl.int32) << bit)
        previous = ~kept
        while kept != previous:
            previous = kept
            kept = tl.sum((is_candidate & ((within_word & previous) == 0)).to(tl.int32) << bit)
        kept_words = tl.where(words == word, kept, kept_words)
        tl.store(keep_flags + first_box + target, ((kept >> bit) & 1) != 0, in_range)
        word += 1


def compute_nms_mask(boxes: Tensor, counts: Tensor, threshold: float, power: float) -> Tensor:
    """Return bool Tensor[..., K], the boxes that NMS keeps within each group.

    Args:
        boxes: Tensor[..., K, 4], best first.
        counts: Tensor[...], the number of valid boxes at the start of each group.
    """
    group_count, capacity = counts.numel(), boxes.shape[-2]
    word_count = triton.cdiv(capacity, 32)
    padded_word_count = triton.next_power_of_2(word_count)
    bits = boxes.new_empty(group_count, capacity, padded_word_count, dtype=torch.int32)
    keep = boxes.new_zeros(boxes.shape[:-1], dtype=torch.bool)
    counts = counts.contiguous()
    grid = group_count, word_count, triton.cdiv(capacity, _BLOCK)
    arguments = capacity, float(threshold), float(power), padded_word_count, _BLOCK
    launch_kernel(_suppression_kernel, grid, boxes.contiguous(), counts, bits, *arguments)
    launch_kernel(_greedy_kernel, (group_count,), bits, counts, keep, capacity, padded_word_count)
    return keep
