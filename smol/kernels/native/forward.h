/* A loaded model, and one pass through its program. */
#pragma once

#include "attention.h"
#include "experts.h"

typedef struct {
    const Kernels *kernels;
    Program program;
    KvCache cache;
    Multiplier multiplier;
    AttentionScratch attention;
    ExpertScratch experts;
    int n_tokens;   /* Ids that the embedding has rows for. */
    Buffer logits;
    int logit_rows; /* The head runs on this many tokens at a time, to keep `logits` small. */
    const uint8_t **starts; /* For each operation and thread, the first weights that it reads after that one. */
    int32_t *best;  /* Room for a ranking of the whole vocabulary. */
} Model;

Model *load_model(const Kernels *kernels, Request *request);

/* Runs all but the head, on at most a batch of tokens whose slots already have parents and positions. */
void run_pass(const Model *model, const int32_t *tokens, int start, int n, int first_scored);

/* Fills `logits` for n tokens of the last pass, from `first`. */
void run_head(const Model *model, int first, int n);
