"""Scores as a map, a picture and a report."""
