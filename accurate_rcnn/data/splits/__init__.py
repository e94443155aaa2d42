"""The images that a run trains on, holds out and recognises later."""
