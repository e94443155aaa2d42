"""Train variants side by side and compare them. See docs/results.md."""
