"""Samplers, and checks on what a sampler drew."""
