#!/bin/bash
set -eu
cd "$(dirname "$0")"
corex=${COREX_HOME:-/usr/local/corex}
include=$("${PYTHON:-python3}" -c "import sysconfig; print(sysconfig.get_path('include'))")
mkdir -p build
"$corex/bin/clang++" -shared -fPIC "-I$include" "--cuda-path=$corex" --cuda-gpu-arch=ivcore10 --no-cuda-version-check \
    csrc/moe_topk_softmax_v3.cu -o build/moe_topk_softmax_v3.so
# The test on the GPU
test -x "$corex/bin/ixsmi"
