"""Finite changes against exact answers and long refits."""
