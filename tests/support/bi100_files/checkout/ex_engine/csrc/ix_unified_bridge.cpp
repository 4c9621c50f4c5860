#include "extension.h"

// Linked against nothing, so this loads only where ixformer's symbols are global.
extern "C" int ixformer_version();
int version = ixformer_version();

EXTENSION(ix_unified_bridge)
