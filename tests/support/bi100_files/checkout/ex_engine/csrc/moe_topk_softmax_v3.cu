#include "extension.h"

EXTENSION(moe_topk_softmax_v3)
