/* Matrix products, shared out between the threads. */
#pragma once

#include "kernels.h"
#include "program.h"

/* One matrix, or a gate and the matrix that it gates, times n rows of an input. */
typedef struct {
    Matrix matrix, gate; /* The gate counts only with the ending GATE. */
    Buffer out;
    int n;
    const int *from, *to; /* The rows of the input and of `out`. Null for 0, 1, 2... */
} Product;

typedef struct {
    const Kernels *kernels;
    Chunk *chunks;
    uint8_t *workspaces;
    size_t workspace_bytes;
    int batch;
} Multiplier;

Multiplier new_multiplier(const Kernels *kernels, const Program *program);

/* Runs products that share the first n_rows of x, and whose matrices have blocks of one length. So do their gates. */
void multiply(const Multiplier *multiplier, const Product *products, int n_products, Buffer x, int n_rows,
              Ending ending, float scale);

/* Where each thread starts to read, when matrices that share their input are multiplied. */
void find_starts(const uint8_t **starts, const Matrix *matrices, int n);
