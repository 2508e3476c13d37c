"""Take a NumPyro distribution apart, rebuild it, and mend its derivatives."""
