"""Guided decoding: holds an answer to a JSON schema, a pattern or a tool call. No module here imports vLLM.

`forms` turns what a request asks for into a grammar over bytes, `automaton` finds the tokens that the grammar allows
next, and `guide` masks the others. Whatever can fail does so while the grammar is built, before the engine runs it.
"""
