/* The Experts operation. */
#pragma once

#include "matmul.h"

typedef struct {
    Product *products; /* One for each expert. */
    int *ends;         /* Where each expert's uses end in the next two. */
    int *tokens, *uses;
} ExpertScratch;

ExpertScratch new_expert_scratch(const Program *program);

void run_experts(const Multiplier *multiplier, const ExpertScratch *scratch, const Program *program, const Op *op,
                 int n_tokens);
