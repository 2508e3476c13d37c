"""Turn a NumPyro model and its draws into a Problem."""
