---
vllm_agreement: false  # the demo's test has it on this vLLM, and it takes two minutes of a core
