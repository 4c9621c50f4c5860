---
minor_changes:
  - >-
    The pack ``qwen3_6`` stands for all packs that Qwen3.6 needs, and ``inventories/qwen3_6`` deploys it on the vendor's
    untouched BI-V100 image. ``qwen3_5`` now runs on that image's transformers 4.51.3, so no upgrade is needed.
  - A pack may name shipped packs under ``includes``. They are applied before it.
