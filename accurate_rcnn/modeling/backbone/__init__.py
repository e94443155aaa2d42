"""The deformable FPN and its bottom-up networks."""
