/* Matrix products, shared out between the threads. */
#pragma once

#include "kernels.h"
#include "memory.h"
#include "program.h"

/* One matrix, or a gate and the matrix that it gates, times n rows of an input. */
typedef struct {
    Matrix matrix, gate; /* With the ending GATE and no gate, the gates are already in `out`. */
    Buffer out;
    int n;
    const int *from, *to; /* The rows of the input and of `out`. Null for 0, 1, 2... */
} Product;

/* The first n_rows of x. It stays quantized for later products, until another input is used. */
typedef struct {
    Buffer x;
    int n_rows;
    const int *listed; /* If not null, the only rows that are used. */
    int n_listed;
    int block; /* What it is quantized for, or 0. */
} Input;

typedef struct {
    const Kernels *kernels;
    Region chunks;
    uint64_t token_bytes; /* Of `chunks`. */
    uint8_t *workspaces;
    size_t workspace_bytes;
    int batch;
} Multiplier;

Multiplier new_multiplier(const Kernels *kernels, const Program *program);

/* Runs products that share an input, and whose matrices have blocks of one length. So do their gates. */
void multiply(const Multiplier *multiplier, const Product *products, int n_products, Input *x, Ending ending,
              float scale);

/* Where each thread starts to read, when matrices that share their input are multiplied. */
void find_starts(const uint8_t **starts, const Matrix *matrices, int n);
