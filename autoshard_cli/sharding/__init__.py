"""Placements, layouts and the moves between layouts."""
