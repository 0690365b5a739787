/* A *use* is one token's choice of one expert: row token * k + rank of the hidden and result buffers. */
#include "experts.h"

#include "memory.h"
#include "pool.h"

enum { OUT, X, ROUTING, HIDDEN, RESULTS };
enum { GATE_WEIGHT, UP_WEIGHT, DOWN_WEIGHT };

ExpertScratch new_expert_scratch(const Program *program) {
    uint64_t n_experts = 0, n_uses = 0;
    for (const Op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->kind != EXPERTS) continue;
        n_experts = MAX(n_experts, (uint64_t)op->ints[0]);
        n_uses = MAX(n_uses, (uint64_t)program->batch * (op->buffers[ROUTING].width / 2));
    }
    return (ExpertScratch){allocate(n_experts * sizeof(Product)), allocate((n_experts + 1) * sizeof(int)),
                           allocate(n_uses * sizeof(int)), allocate(n_uses * sizeof(int))};
}

static int chosen_expert(const Op *op, int token, int rank) {
    float id = buffer_row(op->buffers[ROUTING], token)[rank];
    REQUIRE(id >= 0 && id < (float)op->ints[0]);
    return (int)id;
}

/* A counting sort of the uses by expert. */
static void sort_uses(const ExpertScratch *scratch, const Op *op, int n_tokens, int k) {
    int *ends = memset(scratch->ends, 0, (op->ints[0] + 1) * sizeof(int));
    for (int use = 0; use < n_tokens * k; use++) ends[chosen_expert(op, use / k, use % k) + 1]++;
    for (int expert = 0; expert < op->ints[0]; expert++) {
        REQUIRE(ends[expert + 1] <= n_tokens);
        ends[expert + 1] += ends[expert];
    }
    for (int use = 0; use < n_tokens * k; use++) {
        int at = ends[chosen_expert(op, use / k, use % k)]++;
        scratch->tokens[at] = use / k;
        scratch->uses[at] = use;
    }
}

static int list_products(const ExpertScratch *scratch, const Program *program, const Op *op, int weight, Buffer out,
                         const int *from) {
    int n = 0;
    for (int expert = 0, start = 0; expert < op->ints[0]; start = scratch->ends[expert++])
        if (scratch->ends[expert] > start)
            scratch->products[n++] = (Product){weight_matrix(program, &op->weights[weight], expert),
                                               weight_matrix(program, &op->weights[GATE_WEIGHT], expert),
                                               out, scratch->ends[expert] - start, from + start, scratch->uses + start};
    return n;
}

typedef struct {
    const Kernels *kernels;
    const Op *op;
} Mixing;

static void mix_results(const void *job, int first, int stop, int thread) {
    (void)thread;
    const Mixing *mixing = job;
    const Buffer *b = mixing->op->buffers;
    const int k = b[ROUTING].width / 2, width = b[OUT].width;
    for (int t = first; t < stop; t++)
        for (int rank = 0; rank < k; rank++)
            mixing->kernels->add_scaled(buffer_row(b[OUT], t), buffer_row(b[RESULTS], t) + rank * width, width,
                                        mixing->op->floats[0] * buffer_row(b[ROUTING], t)[k + rank]);
}

void run_experts(const Multiplier *multiplier, const ExpertScratch *scratch, const Program *program, const Op *op,
                 int n_tokens) {
    const Buffer *b = op->buffers;
    const int k = b[ROUTING].width / 2;
    const Buffer hidden = {b[HIDDEN].data, b[HIDDEN].width / k}, results = {b[RESULTS].data, b[OUT].width};
    sort_uses(scratch, op, n_tokens, k);
    int n = list_products(scratch, program, op, UP_WEIGHT, hidden, scratch->tokens);
    multiply(multiplier, scratch->products, n, b[X], n_tokens, GATE, 1);
    list_products(scratch, program, op, DOWN_WEIGHT, results, scratch->uses);
    multiply(multiplier, scratch->products, n, hidden, n_tokens * k, STORE, 1);
    pool_run(mix_results, &(Mixing){multiplier->kernels, op}, n_tokens, 1);
}
