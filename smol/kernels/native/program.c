#include "program.h"

#include "memory.h"

static Op take_op(Request *request, const Program *program, float *scratch, int scratch_width) {
    Op op = {.kind = (OpKind)take_int(request, EMBED, LOGITS)};
    op.n_buffers = take_int(request, 0, MAX_BUFFERS);
    for (int i = 0; i < op.n_buffers; i++) {
        int offset = take_int(request, 0, scratch_width);
        op.buffers[i].data = scratch + (size_t)offset * program->batch;
        op.buffers[i].width = take_int(request, 1, scratch_width - offset);
    }
    op.n_weights = take_int(request, 0, MAX_WEIGHTS);
    for (Weight *w = op.weights; w < op.weights + op.n_weights; w++) {
        w->unit = take_int(request, 0, program->n_units - 1);
        w->offset = take_u64(request);
        const int32_t *shape = take_ints(request, 3, 0, MAX_WIDTH);
        REQUIRE(describe_matrix(&w->matrix, shape[0], shape[1], shape[2]));
    }
    op.n_ints = take_int(request, 0, MAX_INTS);
    for (int i = 0; i < op.n_ints; i++) op.ints[i] = take_int(request, 0, MAX_WIDTH);
    op.n_floats = take_int(request, 0, MAX_WIDTH);
    const void *floats = take_words(request, op.n_floats);
    op.floats = memcpy(allocate(op.n_floats * sizeof(float)), floats, op.n_floats * sizeof(float));
    return op;
}

static bool has_fields(const Op *op, int n_buffers, int n_weights, int n_ints, int n_floats) {
    return op->n_buffers == n_buffers && op->n_weights == n_weights && op->n_ints == n_ints && op->n_floats == n_floats;
}

static bool lies_in_units(const Program *program, const Weight *w, uint64_t size, int n_units) {
    if (n_units > program->n_units - w->unit || w->offset % 4) return false;
    for (const Unit *unit = program->units + w->unit; n_units--; unit++)
        if (w->offset > unit->size || size > unit->size - w->offset) return false;
    return true;
}

static bool is_stack(const Program *program, const Weight *w, int n, int rows, int cols) {
    return rows > 0 && w->matrix.rows == rows && w->matrix.cols == cols &&
           lies_in_units(program, w, (uint64_t)CEIL_DIV(rows, TILE_ROWS) * w->matrix.tile_bytes, n);
}

static bool is_matrix(const Program *program, const Weight *w, int rows, int cols) {
    return is_stack(program, w, 1, rows, cols);
}

static bool is_vector(const Program *program, const Weight *w, int width) {
    return !w->matrix.block && w->matrix.element == F32 && w->matrix.cols == width &&
           lies_in_units(program, w, width * sizeof(float), 1);
}

static bool experts_fit(const Program *p, const Op *op) {
    const Weight *w = op->weights;
    const int n = op->ints[0], n_out = op->buffers[0].width, n_in = op->buffers[1].width;
    const int64_t k = op->buffers[2].width / 2, n_hidden = w[0].matrix.rows;
    return 1 <= k && k <= n && op->buffers[3].width == k * n_hidden && op->buffers[4].width == k * n_out &&
           is_stack(p, &w[0], n, n_hidden, n_in) && is_stack(p, &w[1], n, n_hidden, n_in) &&
           is_stack(p, &w[2], n, n_out, n_hidden);
}

static bool is_sound(const Program *p, const Op *op) {
    const Weight *w = op->weights;
    const Buffer *b = op->buffers;
    const int first = b[0].width, second = b[1].width;
    switch (op->kind) {
    case EMBED: return has_fields(op, 1, 1, 0, 1) && is_matrix(p, w, w->matrix.rows, first);
    case RMS_NORM: return has_fields(op, 2, 1, 0, 1) && first == second && is_vector(p, w, first);
    case MAT_MUL:
        for (int i = 0; i < op->n_weights; i++)
            if (!is_matrix(p, &w[i], b[i].width, b[op->n_weights].width)) return false;
        return has_fields(op, op->n_weights + 1, op->n_weights, 0, 0);
    case MAT_MUL_ADD: return has_fields(op, 2, 1, 0, 1) && is_matrix(p, w, first, second);
    case GATED_MAT_MUL:
        return has_fields(op, 2, 2, 0, 0) && is_matrix(p, w, first, second) && is_matrix(p, w + 1, first, second);
    case ADD_BIAS: return has_fields(op, 1, 1, 0, 1) && is_vector(p, w, first);
    case ROPE_ANGLES: return has_fields(op, 1, 0, 0, first / 2);
    case ROPE: return has_fields(op, 2, 0, 1, 0) && second <= op->ints[0] && first % op->ints[0] == 0;
    case ATTENTION:
        return has_fields(op, 4, 0, 2, 1) && first == second && b[2].width == b[3].width && first % b[2].width == 0 &&
               op->ints[0] < p->n_ops && op->ints[1] > 0 && b[2].width % op->ints[1] == 0;
    case ROUTE: return has_fields(op, 2, 0, 0, 0) && first >= 2 && first / 2 <= second;
    case EXPERTS: return has_fields(op, 5, 3, 1, 1) && experts_fit(p, op);
    case DROP_UNSCORED: return has_fields(op, 0, 0, 0, 0);
    case LOGITS: return has_fields(op, 1, 1, 0, 1) && is_matrix(p, w, p->n_vocab, first);
    }
    return false;
}

Program take_program(Request *request) {
    Program program = {0};
    program.batch = take_int(request, 1, MAX_BATCH);
    program.context = take_int(request, 1, MAX_WIDTH);
    program.n_vocab = take_int(request, 1, MAX_WIDTH);
    program.kv_element = take_int(request, 0, 1) ? I8 : F16;
    const int scratch_width = take_int(request, 1, MAX_WIDTH);
    float *scratch = allocate((uint64_t)scratch_width * program.batch * sizeof(float));
    program.n_units = take_int(request, 1, MAX_WIDTH);
    program.units = allocate(program.n_units * sizeof(Unit));
    for (Unit *unit = program.units; unit < program.units + program.n_units; unit++) {
        unit->file_offset = take_u64(request);
        unit->size = take_u64(request);
        REQUIRE(unit->file_offset < 1ull << 48 && unit->size < 1ull << 38);
    }
    program.n_ops = take_int(request, 1, 1 << 20);
    program.ops = allocate(program.n_ops * sizeof(Op));
    for (int i = 0; i < program.n_ops; i++) {
        program.ops[i] = take_op(request, &program, scratch, scratch_width);
        REQUIRE(is_sound(&program, &program.ops[i]));
        REQUIRE((program.ops[i].kind == LOGITS) == (i == program.n_ops - 1));
    }
    return program;
}
