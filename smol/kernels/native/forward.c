#include "forward.h"

#include "maths.h"
#include "memory.h"
#include "pool.h"
#include "ranking.h"
#include "weights.h"

enum { LOGIT_BYTES = 13 << 18, ROW_GRAIN = 8192 /* Floats. */, MAX_CHOSEN = 1024 };

static const uint8_t **starts_after(const Model *model, const Op *op) {
    return model->starts + (op - model->program.ops) * pool_threads();
}

static void find_all_starts(Model *model) {
    const Program *program = &model->program;
    const size_t row_bytes = pool_threads() * sizeof *model->starts;
    model->starts = allocate(program->n_ops * row_bytes);
    for (const Op *op = program->ops + program->n_ops - 1; op > program->ops; op--) {
        Matrix matrices[MAX_WEIGHTS];
        int n = op->kind == MAT_MUL ? op->n_weights
                                    : op->kind == MAT_MUL_ADD || op->kind == GATED_MAT_MUL || op->kind == LOGITS;
        for (int i = 0; i < n; i++) matrices[i] = weight_matrix(program, &op->weights[i], 0);
        if (n || op->kind == EXPERTS) /* Which experts will be read is not known. */
            find_starts(starts_after(model, op - 1), matrices, n);
        else
            memcpy(starts_after(model, op - 1), starts_after(model, op), row_bytes);
    }
}

Model *load_model(const Kernels *kernels, Request *request) {
    Model *model = allocate(sizeof *model);
    const char *path = take_text(request);
    Program *program = &model->program;
    *program = take_program(request);
    model->kernels = kernels;
    model->cache = new_kv_cache(kernels, program);
    model->multiplier = new_multiplier(kernels, program);
    model->attention = new_attention_scratch(&model->cache);
    model->experts = new_expert_scratch(program);
    model->n_tokens = MAX_WIDTH;
    for (const Op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->kind == EMBED) model->n_tokens = MIN(model->n_tokens, op->weights[0].matrix.rows);
        if (op->kind == ROUTE) REQUIRE(op->buffers[0].width / 2 <= MAX_CHOSEN);
    }
    const int row_bytes = program->n_vocab * (int)sizeof(float);
    model->logit_rows = MAX(1, MIN(program->batch, LOGIT_BYTES / row_bytes));
    model->logits = (Buffer){allocate((uint64_t)model->logit_rows * row_bytes), program->n_vocab};
    model->best = allocate(program->n_vocab * sizeof(int32_t));
    read_units(program, path);
    find_all_starts(model);
    return model;
}

typedef struct {
    const Model *model;
    const Op *op;
    const int32_t *tokens;
    const int *positions;
} RowJob;

static void route(const Kernels *kernels, float *out, int k, const float *logits, int n) {
    int32_t best[MAX_CHOSEN];
    find_best(kernels, logits, n, k, best);
    float *shares = out + k;
    for (int i = 0; i < k; i++) {
        out[i] = (float)best[i];
        shares[i] = logits[best[i]];
    }
    float sum = kernels->exp_sum(shares, shares, k, kernels->largest(logits, n), 1);
    for (int i = 0; i < k; i++) shares[i] /= sum;
}

/* The operations that treat each token by itself. */
static void run_rows(const void *pointer, int first, int stop, int thread) {
    (void)thread;
    const RowJob *job = pointer;
    const Op *op = job->op;
    const Kernels *kernels = job->model->kernels;
    const Matrix weight = op->n_weights ? weight_matrix(&job->model->program, op->weights, 0) : (Matrix){0};
    const float *vector = (const float *)weight.data;
    const Buffer out = op->buffers[0], in = op->buffers[op->n_buffers - 1];
    for (int t = first; t < stop; t++) {
        float *row = buffer_row(out, t);
        switch (op->kind) {
        case EMBED: kernels->read_row(row, &weight, job->tokens[t], op->floats[0]); break;
        case RMS_NORM: kernels->rms_norm(row, buffer_row(in, t), vector, out.width, op->floats[0]); break;
        case ADD_BIAS: kernels->add_scaled(row, vector, out.width, op->floats[0]); break;
        case ROUTE: route(kernels, row, out.width / 2, buffer_row(in, t), in.width); break;
        case ROPE:
            for (int at = 0; at < out.width; at += op->ints[0]) kernels->rotate(row + at, buffer_row(in, t), in.width);
            break;
        case ROPE_ANGLES:
            for (int i = 0; i < op->n_floats; i++)
                cosine_and_sine((float)job->positions[t] * op->floats[i], row + 2 * i);
            break;
        default: break;
        }
    }
}

/* Matrices whose blocks have one length share their quantized input, and one job. */
static void run_products(const Model *model, const Op *op, int n, Ending ending, float scale) {
    bool done[MAX_WEIGHTS] = {false};
    for (int first = 0; first < op->n_weights; first++) {
        Product products[MAX_WEIGHTS];
        int count = 0;
        for (int i = first; i < op->n_weights; i++) {
            if (done[i] || op->weights[i].matrix.block != op->weights[first].matrix.block) continue;
            done[i] = true;
            Matrix matrix = weight_matrix(&model->program, &op->weights[i], 0);
            products[count++] = (Product){.matrix = matrix, .out = op->buffers[i], .n = n};
        }
        if (count) multiply(&model->multiplier, products, count, op->buffers[op->n_weights], n, ending, scale);
    }
}

static void run_gated(const Model *model, const Op *op, int n) {
    Product product = {weight_matrix(&model->program, &op->weights[1], 0),
                       weight_matrix(&model->program, &op->weights[0], 0), op->buffers[0], .n = n};
    multiply(&model->multiplier, &product, 1, op->buffers[1], n, GATE, 1);
}

void run_pass(const Model *model, const int32_t *tokens, int start, int n_tokens, int first_scored) {
    int first = 0;
    for (const Op *next = model->program.ops; next->kind != LOGITS && first < n_tokens; next++) {
        Op op = *next;
        for (int i = 0; i < op.n_buffers; i++) op.buffers[i].data = buffer_row(op.buffers[i], first);
        const int n = n_tokens - first;
        pool_foresee(starts_after(model, next));
        switch (op.kind) {
        case MAT_MUL: run_products(model, &op, n, STORE, 1); break;
        case MAT_MUL_ADD: run_products(model, &op, n, ADD, op.floats[0]); break;
        case GATED_MAT_MUL: run_gated(model, &op, n); break;
        case EXPERTS: run_experts(&model->multiplier, &model->experts, &model->program, &op, n); break;
        case DROP_UNSCORED: first = first_scored; break;
        case ATTENTION:
            attend(&model->cache, &model->attention, &op, start + first, n,
                   next[1].kind == DROP_UNSCORED ? first_scored - first : 0);
            break;
        default: {
            RowJob job = {model, &op, tokens + first, model->cache.positions + start + first};
            pool_run(run_rows, &job, n, CEIL_DIV(ROW_GRAIN, op.buffers[0].width));
        }
        }
    }
}

void run_head(const Model *model, int first, int n) {
    const Op *op = &model->program.ops[model->program.n_ops - 1];
    Product product = {.matrix = weight_matrix(&model->program, op->weights, 0), .out = model->logits, .n = n};
    Buffer x = {buffer_row(op->buffers[0], first), op->buffers[0].width};
    pool_foresee(starts_after(model, model->program.ops)); /* The next token's. */
    multiply(&model->multiplier, &product, 1, x, n, STORE, op->floats[0]);
}
