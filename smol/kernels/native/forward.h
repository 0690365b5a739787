/* One pass through a model's program. */
#pragma once

#include "model.h"

/* Runs all but the head, on at most a batch of tokens whose slots already have parents and positions.
   False if it gave up, as the client no longer waits. */
bool run_pass(Model *model, const int32_t *tokens, int start, int n, int first_scored);

/* Fills `logits` for n tokens of the last pass, from `first`. */
void run_head(const Model *model, int first, int n);
