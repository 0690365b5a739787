/* The Route operation, for one token: out[:k] = the chosen experts, and out[k:] = their shares. */
#pragma once

#include "kernels.h"

enum { MAX_CHOSEN = 1024 };

void route(const Kernels *kernels, float *out, int k, const float *logits, int n);
