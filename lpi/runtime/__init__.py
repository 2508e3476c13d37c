"""How lpi runs JAX: precision, compiling, batching, threads, and other libraries' private names."""
