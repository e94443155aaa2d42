"""The poolers, the box and mask heads, and the RoI heads that combine them."""
