---
minor_changes:
  - >-
    qwen3_5 - With CUDA graphs, the next step is scheduled while the GPU works out the current one. Without them, up to
    four sequences decode from a prepared list of launches.
  - engine_fixes - A long prompt no longer holds up the engine for seconds once the prefix cache is full.
bugfixes:
  - >-
    engine_fixes - A token id outside the vocabulary, a pattern that cannot be read, and more choices than
    ``max-num-seqs`` get status 400. They ended the engine, or held up all later requests. So does beam search with a
    field that it would ignore.
  - >-
    cpu_backend - With ``disable-frontend-multiprocessing`` and without ``qwen3_parsers``, a guided request gets status
    400. It ended the engine.
  - >-
    qwen3_5 - The text parts of a message are joined as Qwen's template joins them, with no newline. Image data with
    characters outside base64 is refused.
breaking_changes:
  - >-
    ``cpu_backend``, ``engine_fixes``, ``hot_path`` and the ``qwen3_*`` packs have changed, so the next deploy restarts
    the servers that list them.
