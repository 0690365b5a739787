/* The executor: `executor THREADS [ISA]` answers requests on stdin until it closes. */
#include "steps.h"

#include <stdio.h>
#include <stdlib.h>

#include "memory.h"
#include "pool.h"

enum { N_MODELS = 2 /* A target and its draft. */ };

static const char MAGIC[8] = {0x7f, 's', 'm', 'o', 'l', '\r', '\n', 0x1a};

/* The client skips all output up to the magic and its own nonce: a login banner, or an answer it gave up on. */
static void serve_sync(Request *request) {
    send_bytes(MAGIC, sizeof MAGIC);
    send_bytes(take_words(request, 2), 8);
    send_frame(DATA, &(uint32_t){PROTOCOL_VERSION}, 4);
}

static ReplyKind serve_model(const Kernels *kernels, Request *request) {
    static Model *models[N_MODELS];
    const int index = take_int(request, 0, N_MODELS - 1);
    REQUIRE((request->kind == LOAD_MODEL) == !models[index]);
    Model *model = models[index];
    switch (request->kind) {
    case LOAD_MODEL: models[index] = load_model(kernels, request); return DONE;
    case KEEP: kv_keep(&model->cache, take_int(request, 0, model->cache.n_filled - 1)); return DONE;
    case STEP: return serve_step(model, request);
    default: return serve_greedy(model, request);
    }
}

int main(int argc, char **argv) {
    static char output[1 << 16];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    const int n_threads = argc > 1 ? atoi(argv[1]) : 0;
    if (n_threads < 1 || n_threads > MAX_THREADS) {
        fprintf(stderr, "usage: %s THREADS [ISA], with 1 to %d threads. smol starts it.\n", *argv, MAX_THREADS);
        return 2;
    }
    const Kernels *kernels = choose_kernels(argc > 2 ? argv[2] : "");
    for (bool started = false;;) {
        Request request = next_request();
        REQUIRE(request.kind <= BANDWIDTH && (started || request.kind == SYNC));
        ReplyKind ending = DONE;
        switch (request.kind) {
        case SYNC:
            serve_sync(&request);
            if (!kernels) fail("This processor cannot run smol's %s kernels. Unset SMOL_ISA.", argv[2]);
            if (!started) pool_start(n_threads);
            started = true;
            send_frame(DATA, kernels->isa, strlen(kernels->isa));
            break;
        case PEAK_RAM: send_frame(DATA, &(uint64_t){peak_ram_bytes()}, 8); break;
        case BANDWIDTH: send_frame(DATA, &(double){measure_bandwidth(kernels, take_u64(&request))}, 8); break;
        default: ending = serve_model(kernels, &request);
        }
        send_header(ending, 0);
    }
}
