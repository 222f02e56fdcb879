"""A plan as code or flags for a framework."""
