#!/bin/bash
set -eu
cd "$(dirname "$0")"
corex=${COREX_HOME:-/usr/local/corex}
ask() { "${PYTHON:-python3}" -c "import sysconfig; print(sysconfig.$1)"; }
mkdir -p build
"$corex/bin/clang++" -shared -fPIC "-I$(ask "get_path('include')")" \
    csrc/ix_unified_bridge.cpp -o "build/ix_unified_bridge$(ask "get_config_var('EXT_SUFFIX')")"
