"""Partitioned decode attention. `binding.bind` puts it in place."""
