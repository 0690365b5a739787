/* A job waits for its items, not for the threads, so a thread that the system has put aside delays nothing. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "wire.h"

/* Workers stay awake over the gap between two tokens: waking one costs as much as a small layer. */
static const double AWAKE_SECONDS = 0.003;
enum { SPINS_PER_YIELD = 256, STACK_BYTES = 256 << 10 };

static int n_threads = 1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_ready = PTHREAD_COND_INITIALIZER;
static _Alignas(2 * CACHE_LINE) atomic_int n_asleep;
static _Alignas(2 * CACHE_LINE) atomic_int n_unfinished;
static _Alignas(2 * CACHE_LINE) struct {
    atomic_int n_unclaimed, grain;
    Task task;
    const void *job;
    int n;
} current;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* True now and then, after giving way to other threads. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS_PER_YIELD) return false;
    sched_yield();
    return true;
}

static void work(int thread) {
    int left = atomic_load(&current.n_unclaimed), done = 0;
    while (left) {
        int grain = atomic_load_explicit(&current.grain, memory_order_relaxed);
        int count = MAX(grain, left * 2 / (3 * n_threads) / grain * grain);
        count = MIN(left, count);
        if (!atomic_compare_exchange_weak(&current.n_unclaimed, &left, left - count)) continue;
        /* Read only now: the job cannot change while some of its items are held. */
        current.task(current.job, current.n - left, current.n - left + count, thread);
        done += count;
        left = atomic_load(&current.n_unclaimed);
    }
    if (done) atomic_fetch_sub(&n_unfinished, done);
}

static void wait_for_work(void) {
    unsigned spins = 0;
    double deadline = 0;
    while (!atomic_load(&current.n_unclaimed)) {
        if (!spin(&spins)) continue;
        if (!deadline) deadline = seconds_now() + AWAKE_SECONDS;
        if (seconds_now() < deadline) continue;
        pthread_mutex_lock(&lock);
        atomic_fetch_add(&n_asleep, 1);
        if (!atomic_load(&current.n_unclaimed)) pthread_cond_wait(&work_ready, &lock);
        atomic_fetch_sub(&n_asleep, 1);
        pthread_mutex_unlock(&lock);
        deadline = 0;
    }
}

static void *worker(void *thread) {
    for (;;) {
        wait_for_work();
        work((int)(intptr_t)thread);
    }
    return NULL;
}

void pool_start(int count) {
    n_threads = count;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (intptr_t i = 1; i < count; i++) {
        pthread_t id;
        if (pthread_create(&id, &attributes, worker, (void *)i))
            fail("The system refused to start %d threads. Ask for fewer with -t.", count);
    }
}

int pool_threads(void) { return n_threads; }

void pool_run(Task task, const void *job, int n, int grain) {
    if (n <= grain || n_threads == 1) {
        task(job, 0, n, 0);
        return;
    }
    current.task = task;
    current.job = job;
    current.n = n;
    atomic_store_explicit(&current.grain, grain, memory_order_relaxed);
    atomic_store_explicit(&n_unfinished, n, memory_order_relaxed);
    atomic_store(&current.n_unclaimed, n);
    if (atomic_load(&n_asleep)) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&work_ready);
        pthread_mutex_unlock(&lock);
    }
    work(0);
    for (unsigned spins = 0; atomic_load(&n_unfinished);) spin(&spins);
}
