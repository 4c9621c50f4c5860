#!/bin/bash
# Patches the live install in place and keeps no record, as the script that bi100_qwen36 replaces does.
set -eu
cd "$(dirname "$0")"
python=${PYTHON:-python3}
export PYTHONDONTWRITEBYTECODE=1
root_of() { "$python" -c "import patch_utils; print(patch_utils.package_root('$1'))"; }
apply() { for name; do "$python" "patch_$name.py"; done; }
vllm=$(root_of vllm)
transformers=$(root_of transformers)
site=$(dirname "$vllm")

rm -r "$transformers" "$transformers"-*.dist-info
"$python" -m zipfile -e wheels/transformers-*.whl "$(dirname "$transformers")"
cp -r vendor_overrides/vllm/. "$vllm"
(cd prebuilt/corex-3.2.3-ivcore10 && sha256sum --quiet -c SHA256SUMS && install -t "$vllm" $(cut -c67- SHA256SUMS))
bash ../ex_engine/build_moe_topk.sh || true
cp bi100_env.py bi100_profile.py block_major_kv_cache.py gdn_prefix.py sequence.py "$vllm"
cp paged_attn.py "$vllm/attention/ops"
cp scheduler.py "$vllm/core"
cp mamba_cache.py qwen3_5.py "$vllm/model_executor/models"
cp -r qwen3_5 qwen3_5_moe "$transformers/models"
cp -r reasoning "$vllm"
cp qwen3coder_tool_parser.py "$vllm/entrypoints/openai/tool_parsers"
cp protocol.py cli_args.py serving_chat.py serving_tokenization.py api_server.py "$vllm/entrypoints/openai"
cp chat_utils.py "$vllm/entrypoints"
apply corex_swap_blocks block_major_cache_engine worker_cache_transfer_order model_runner executor_startup_debug
apply worker_startup_profile_guard block_major_worker_capacity transformers_qwen3_5 vllm_qwen3_5
apply block_manager_cache_trace xformers_sdpa_seq xformers_profile vllm_tool_parser

cd ../ex_engine
mkdir -p "$site/ex_engine/python"
touch "$site/ex_engine/__init__.py"
cp python/*.py "$site/ex_engine/python"
cp python/{ix_unified,corex_so_loader,moe_fused_dispatch,ex_topk_bridge}.py "$vllm"
if [ -f build/moe_topk_softmax_v3.so ]; then
    install -D -t "$site/ex_engine/build" build/moe_topk_softmax_v3.so
    install -t "$site/ex_engine" build/moe_topk_softmax_v3.so
fi
if bash build_unified_bridge.sh; then
    install -t "$vllm" build/ix_unified_bridge*.so
fi
