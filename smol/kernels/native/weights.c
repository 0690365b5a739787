/* Units are read, not mapped: huge pages make decoding faster, and a file that changes later cannot crash a run. */
#include "weights.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "memory.h"
#include "pool.h"

enum { MAX_READ_BYTES = 1 << 30 };

typedef struct {
    const Unit *units;
    const char *path;
    int file;
} Reading;

static _Noreturn void fail_to_read(const char *path) {
    fail("Could not read %s: %s. Check the file and its disk.", path, strerror(errno));
}

static void read_some(const void *job, int first, int stop, int thread) {
    (void)thread;
    const Reading *reading = job;
    for (const Unit *unit = reading->units + first; unit < reading->units + stop; unit++)
        for (uint64_t done = 0; done < unit->size;) {
            size_t size = MIN(unit->size - done, MAX_READ_BYTES);
            ssize_t got = pread(reading->file, unit->data + done, size, (off_t)(unit->file_offset + done));
            if (got == 0) fail("%s is cut off. Download, convert or repack it again.", reading->path);
            if (got < 0 && errno != EINTR) fail_to_read(reading->path);
            done += MAX(got, 0);
        }
}

void read_units(Program *program, const char *path) {
    Reading reading = {program->units, path, open(path, O_RDONLY)};
    if (reading.file < 0) fail_to_read(path);
    uint64_t total = 0;
    for (int i = 0; i < program->n_units; i++) total += ROUND_UP(program->units[i].size, CACHE_LINE);
    uint8_t *arena = allocate(total);
    for (int i = 0; i < program->n_units; i++) {
        program->units[i].data = arena;
        arena += ROUND_UP(program->units[i].size, CACHE_LINE);
    }
    pool_run(read_some, &reading, program->n_units, 1);
    close(reading.file);
}
