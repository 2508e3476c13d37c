"""The generalized eigenproblem: of one matrix, of many small ones, and of a sample."""
