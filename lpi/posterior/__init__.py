"""The posterior under a change: exact, reweighted, carried or refitted."""
