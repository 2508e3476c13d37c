"""The models that were written after the method was fixed."""

CASES = {}
