---
minor_changes:
  - >-
    Releases with the same runtime and files share the compile caches of vLLM, Triton, Inductor, FlashInfer and torch's
    extensions, so a changed flag compiles only what is new. The first start after the upgrade fills them.
  - A model that fits in the node's free memory is read while the old server still serves.
  - >-
    ``status`` finds an edited, added or deleted file anywhere in the server's vLLM, by its installer's record. One that
    was so before the first deploy is shown as ``found modified``, and fails nothing.
