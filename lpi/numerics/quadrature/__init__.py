"""Integrals in one and two dimensions."""
