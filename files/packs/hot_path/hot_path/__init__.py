"""Compiled kernels for vLLM's hot ops. `binding.bind` puts them in place."""
