#include "routing.h"

#include "ranking.h"

void route(const Kernels *kernels, float *out, int k, const float *logits, int n) {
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
