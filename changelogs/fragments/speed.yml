---
minor_changes:
  - >-
    ``hot_path`` splits a long cached context for a few new tokens, as in an agent's next turn. On Hopper, prefill over a
    cached context is also about twice as fast, and the delta rule prefills on tensor cores from Ampere on.
  - >-
    ``qwen3_5`` decodes up to four sequences with about half of the Python for each token, which doubles the speed of one
    with ``enforce_eager``. It uses ``hot_path``'s new op ``project``. If ``FLEETOPS_HOT_PATH_OPS`` lists ops by name, add
    that one to gain this. To keep the vendor's BLAS for those products, set ``all,-project``.
