#include "steps.h"

#include "maths.h"
#include "ranking.h"

typedef struct {
    int k, n_ids;
    const int32_t *ids;
    float temperature;
} Wanted;

static void link_slot(KvCache *cache, int slot, int parent) {
    REQUIRE(parent < slot);
    cache->parents[slot] = parent;
    cache->positions[slot] = parent < 0 ? 0 : cache->positions[parent] + 1;
    cache->n_filled = slot + 1;
}

static void send_logits(const float *row, const int32_t *ids, int n) {
    float some[256];
    for (int first = 0; first < n; first += 256) {
        const int count = MIN(256, n - first);
        for (int i = 0; i < count; i++) some[i] = row[ids[first + i]];
        send_bytes(some, count * sizeof(float));
    }
}

/* False if a logit is not finite. */
static bool send_row(const Model *model, const float *row, const Wanted *wanted) {
    const Kernels *kernels = model->kernels;
    const int n = model->program.n_vocab, k = wanted->k;
    const float top = kernels->largest(row, n);
    if (top != top) return false;
    const float sum = kernels->exp_sum(NULL, row, n, top, MIN(1 / wanted->temperature, __FLT_MAX__));
    const float log_sum_exp = (float)((double)top / wanted->temperature + logarithm(sum));
    send_header(DATA, ((size_t)(k ? 2 * k : n) + wanted->n_ids + 1) * 4);
    if (k) {
        find_best(kernels, row, n, k, model->best);
        send_bytes(model->best, k * sizeof(int32_t));
        send_logits(row, model->best, k);
    } else {
        send_bytes(row, n * sizeof(float));
    }
    send_logits(row, wanted->ids, wanted->n_ids);
    send_bytes(&log_sum_exp, sizeof log_sum_exp);
    return true;
}

static bool send_rows(const Model *model, int first, int stop, const Wanted *wanted) {
    for (; first < stop; first += model->logit_rows) {
        const int n = MIN(model->logit_rows, stop - first);
        run_head(model, first, n);
        for (int i = 0; i < n; i++)
            if (!send_row(model, buffer_row(logits_buffer(model), i), wanted)) return false;
    }
    return true;
}

ReplyKind serve_step(Model *model, Request *request) {
    const Program *program = &model->program;
    const int start = take_int(request, 0, model->cache.n_filled);
    const int n = take_int(request, 1, program->context - start);
    const int32_t *tokens = take_ints(request, n, 0, model->n_tokens - 1);
    const int32_t *parents = take_ints(request, n, -1, program->context);
    const int first_scored = n - take_int(request, 0, n);
    Wanted wanted = {.k = take_int(request, 0, program->n_vocab)};
    wanted.temperature = take_float(request);
    wanted.n_ids = take_int(request, 0, INT32_MAX);
    wanted.ids = take_ints(request, wanted.n_ids, 0, program->n_vocab - 1);
    REQUIRE(wanted.temperature > 0);
    /* Passes of equal length, in whole groups of tokens: a short last one would pay for all the weights again. */
    const int even = CEIL_DIV(n, CEIL_DIV(n, program->batch));
    const int length = MIN(program->batch, ROUND_UP(even, MAX_TOKEN_GROUP));
    for (int first = 0; first < n && !(first && client_moved_on()); first += length) {
        const int count = MIN(length, n - first), scored = MAX(0, MIN(count, first_scored - first));
        for (int i = first; i < first + count; i++) link_slot(&model->cache, start + i, parents[i]);
        if (!run_pass(model, tokens + first, start + first, count, scored)) break;
        if (!send_rows(model, scored, count, &wanted)) return NOT_FINITE;
    }
    return DONE;
}

ReplyKind serve_greedy(Model *model, Request *request) {
    const int n_vocab = model->program.n_vocab;
    REQUIRE(n_vocab <= model->n_tokens);
    const int start = take_int(request, 0, model->cache.n_filled);
    const int n = take_int(request, 0, model->program.context - start);
    int32_t token = take_int(request, 0, model->n_tokens - 1);
    const int n_stops = take_int(request, 0, INT32_MAX);
    const int32_t *stops = take_words(request, n_stops);
    for (int slot = start; slot < start + n && !(slot > start && client_moved_on()); slot++) {
        link_slot(&model->cache, slot, slot - 1);
        if (!run_pass(model, &token, slot, 1, 0)) break;
        run_head(model, 0, 1);
        const float top = model->kernels->largest(logits_buffer(model).data, n_vocab);
        if (top != top) return NOT_FINITE;
        find_best(model->kernels, logits_buffer(model).data, n_vocab, 1, &token);
        send_frame(DATA, &token, sizeof token);
        for (int i = 0; i < n_stops; i++)
            if (stops[i] == token) return DONE;
    }
    return DONE;
}
