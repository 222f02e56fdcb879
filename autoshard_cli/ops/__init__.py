"""Operators, each described by one rule and one kernel."""
