/* Adds each of ROWS rows of WIDTH floats to the one of COUNT results that its id names.
   Each of THREADS threads owns a range of ids and adds in the order of the rows, so nothing races. */
#include "kernel.h"
#include "vector.h"

INLINE void add(float *sum, const float *row, int n) {
    store_f32(sum, load_f32(sum, n) + load_f32(row, n), n);
}

const char *run(const Call *call) {
    const float *rows = call->in[0];
    const int64_t *ids = call->in[1];
    float *sums = call->out[0];
    for (long row = 0; row < ROWS; row++)
        if (ids[row] < 0 || ids[row] >= COUNT) return "an index is out of range";
#pragma omp parallel for num_threads(THREADS) schedule(static) if (THREADS > 1)
    for (long part = 0; part < THREADS; part++) {
        const long first = part * COUNT / THREADS, end = (part + 1) * COUNT / THREADS;
        __builtin_memset(sums + first * WIDTH, 0, (end - first) * WIDTH * sizeof(float));
        for (long row = 0; row < ROWS; row++) {
            if (ids[row] < first || ids[row] >= end) continue;
            float *sum = sums + ids[row] * WIDTH;
            const long whole = WIDTH - WIDTH % LANES;
            for (long i = 0; i < whole; i += LANES) add(sum + i, rows + row * WIDTH + i, LANES);
            if (WIDTH % LANES) add(sum + whole, rows + row * WIDTH + whole, WIDTH % LANES);
        }
    }
    return NULL;
}
