/* A program as the executor holds it. smol/program.py says what each operation does. */
#pragma once

#include "formats.h"
#include "wire.h"

typedef enum {
    EMBED, RMS_NORM, MAT_MUL, MAT_MUL_ADD, GATED_MAT_MUL, ADD_BIAS, ROPE_ANGLES, ROPE, ATTENTION, ROUTE, EXPERTS,
    DROP_UNSCORED, LOGITS,
} OpKind;

enum { MAX_BUFFERS = 5, MAX_WEIGHTS = 3, MAX_INTS = 2, MAX_BATCH = 1024, MAX_WIDTH = 1 << 24 };

typedef struct {
    uint64_t file_offset, size;
    uint8_t *data;
} Unit;

typedef struct {
    float *data;
    int width;
} Buffer;

typedef struct {
    Matrix matrix; /* Without its data, which moves with the unit. */
    int unit;
    uint64_t offset;
} Weight;

/* An operation's fields, sorted by type, each type in the order of its class. */
typedef struct {
    OpKind kind;
    int n_buffers, n_weights, n_ints, n_floats;
    Buffer buffers[MAX_BUFFERS];
    Weight weights[MAX_WEIGHTS];
    int ints[MAX_INTS];
    float *floats;
} Op;

typedef struct {
    int batch, context, n_vocab, n_units, n_ops;
    Element kv_element;
    Unit *units;
    Op *ops;
} Program;

/* Fails on a program that would reach outside its memory. The units are not yet read. */
Program take_program(Request *request);

INLINE float *buffer_row(Buffer buffer, int token) { return buffer.data + (size_t)token * buffer.width; }

/* The matrix that lies `later` units after the weight's own. */
INLINE Matrix weight_matrix(const Program *program, const Weight *weight, int later) {
    Matrix matrix = weight->matrix;
    matrix.data = program->units[weight->unit + later].data + weight->offset;
    return matrix;
}
