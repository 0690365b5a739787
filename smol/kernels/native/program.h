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
    int piece_rows; /* A matrix may be cut into pieces of whole tiles, each in the unit after the last. */
} Weight;

/* An operation's fields, sorted by type, each type in the order of its class. */
typedef struct {
    OpKind kind;
    int n_buffers, n_weights, n_ints, n_floats;
    Buffer buffers[MAX_BUFFERS]; /* Without their data, which depends on the length of the pass. */
    int offsets[MAX_BUFFERS];
    Weight weights[MAX_WEIGHTS];
    int ints[MAX_INTS];
    float *floats;
} Op;

typedef struct {
    uint64_t cache_bytes, reserve_bytes;
    int step_bytes, slot_bytes, n_slots, ring_slots, n_readers, max_guesses, n_cells;
    float decay;
    int *cells;
    float *scores; /* For each unit. */
} Paging;

typedef struct {
    int batch, context, n_vocab, scratch_width, n_units, n_ops;
    float emulated_rate;
    bool is_paged;
    Paging paging;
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

INLINE int n_pieces(const Weight *weight) { return CEIL_DIV(weight->matrix.rows, weight->piece_rows); }

INLINE Matrix weight_piece(const Program *program, const Weight *weight, int piece) {
    Matrix matrix = weight_matrix(program, weight, piece);
    matrix.rows = MIN(weight->piece_rows, matrix.rows - piece * weight->piece_rows);
    return matrix;
}
