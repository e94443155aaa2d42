"""Scores and error analysis, from detections in memory or in a results file."""
