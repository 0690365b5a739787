#include "memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "pool.h"
#include "wire.h"

enum { HUGE_PAGE = 2 << 20, SMALL = 64 << 10, PROBE_PIECE = 1 << 20, PROBE_ROUNDS = 5, MAX_PROBE_STREAMS = 8 };

static _Noreturn void fail_to_allocate(uint64_t size) {
    fail("The system refused %.0f MB of memory. Use a smaller model or context (-c), or close other programs.",
         (double)size / 1e6);
}

static uint8_t *map_pages(uint64_t size) {
    if (size >= SIZE_MAX) fail_to_allocate(size);
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) fail_to_allocate(size);
    return pages;
}

/* Only whole huge pages are advised, so that they never add to the memory held. */
static uint8_t *use_huge_pages(uint8_t *pages, uint64_t size) {
    uint8_t *aligned = pages + (-(uintptr_t)pages & (HUGE_PAGE - 1));
#ifdef MADV_HUGEPAGE
    madvise(aligned, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    madvise(aligned + size / HUGE_PAGE * HUGE_PAGE, size % HUGE_PAGE, MADV_NOHUGEPAGE);
#else
    (void)size;
#endif
    return aligned;
}

void *allocate(uint64_t size) {
    if (size >= HUGE_PAGE) return use_huge_pages(map_pages(size + HUGE_PAGE), size);
    if (size >= SMALL) return map_pages(size);
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, size + 1)) fail_to_allocate(size);
    return memset(memory, 0, size);
}

uint64_t peak_ram_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    if (!status) { /* Apple's systems, which count in bytes. */
        struct rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        return usage.ru_maxrss;
    }
    unsigned long long total = 0, kib;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %llu", &kib) == 1 || sscanf(line, "VmSwap: %llu", &kib) == 1) total += kib;
    fclose(status);
    return total * 1024;
}

typedef struct {
    const Kernels *kernels;
    uint8_t *data;
    int n_streams;
} Probe;

static void read_pieces(const void *job, int first, int stop, int thread) {
    (void)thread;
    const Probe *probe = job;
    uint8_t *data = probe->data + (size_t)first * PROBE_PIECE;
    data[0] = (uint8_t)probe->kernels->read_all(data, (size_t)(stop - first) * PROBE_PIECE, probe->n_streams);
}

double measure_bandwidth(const Kernels *kernels, uint64_t size) {
    REQUIRE(size >= PROBE_PIECE && size / PROBE_PIECE < 1 << 20);
    size = size / PROBE_PIECE * PROBE_PIECE;
    uint8_t *pages = map_pages(size + HUGE_PAGE);
    Probe probe = {kernels, memset(use_huge_pages(pages, size), 1, size), 0};
    double best = 0;
    for (probe.n_streams = 1; probe.n_streams <= MAX_PROBE_STREAMS; probe.n_streams *= 2) {
        const double start = seconds_now();
        for (int round = 0; round < PROBE_ROUNDS; round++) pool_run(read_pieces, &probe, (int)(size / PROBE_PIECE), 1);
        const double rate = PROBE_ROUNDS * (double)size / (seconds_now() - start);
        best = MAX(best, rate);
    }
    munmap(pages, size + HUGE_PAGE);
    return best;
}
