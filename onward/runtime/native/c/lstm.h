/* The recurrence of a plain LSTM, forward or backward, as in passes/lowering/cells.py.

   The rows of a batch do not meet, so each thread takes some through all time steps without waiting. */
#include "functions.h"
#include "tile.h"
#include "packing.h"

typedef struct {
    int32_t steps, batch, width;
    int32_t is_backward, saves;
    Table inner, outer; /* the layout of `r` as the right operand of a time step's product */
    Table counting, a_rows, c_rows; /* multiples of one, and of a row of its left operand and of its result */
} Sweep;

enum { GATES = 4 }; /* input, output, forget, cell */
enum { EARLIER_H, TO_I, TO_O, TO_F, TO_G, TO_CELL, TO_EARLIER_CELL };
/* The inputs and outputs of each direction. `LENGTHS` is int64 and within the sequence. */
enum { R = 1, LENGTHS, INPUT_GATES, INITIAL_H, INITIAL_C };
enum { Y, LAST_H, LAST_C, SAVED };
enum { G_Y = LENGTHS + 1, G_LAST_H, G_LAST_C, FACTORS };
enum { G_GATES, G_BIAS, G_INITIAL_H, G_INITIAL_C };

#define IN(which) ((const float *)call->in[which])
#define OUT(which) ((float *)call->out[which])

static int depth_of(const Sweep *p) { return p->is_backward ? GATES * p->width : p->width; }
static int columns_of(const Sweep *p) { return p->is_backward ? p->width : GATES * p->width; }

/* These rows of c = a @ r + addend. All three are dense. */
static void multiply(const Sweep *p, const float *packed, Range rows, const float *a, const float *addend,
                     float *c) {
    const size_t depth = depth_of(p), columns = columns_of(p);
    /* A group of panels stays in the cache while all rows pass it. */
    const int group = round_up(1 + (1 << 12) / depth, PANEL);
    Strip s = {a, addend ? addend : c, c, .inner = TABLE(p, counting), .depth = depth, depth / RUN * RUN};
    s.alpha = 1, s.beta = addend != NULL;
    for (int first = 0; first < columns; first += group)
        for (int row = rows.start; row < rows.end; row += ROWS) {
            const int height = least(ROWS, rows.end - row);
            s.a_rows = TABLE(p, a_rows) + row, s.addend_rows = s.c_rows = TABLE(p, c_rows) + row;
            for (int column = first; column < least(first + group, columns); column += PANEL)
                multiply_panel(&s, packed + column * depth, height, column, least(PANEL, columns - column));
        }
}

/* `n` units of one row. `at` is their place in a sequence of states, and `cell` their running state. */
INLINE void forward_units(const Call *call, const float *z, size_t width, const float *h, float *cell,
                          size_t at, int saves, int n) {
    f32v i = sigmoid_f32(load_f32(z, n)), o = sigmoid_f32(load_f32(z + width, n));
    f32v f = sigmoid_f32(load_f32(z + 2 * width, n)), g = tanh_f32(load_f32(z + 3 * width, n));
    f32v kept = load_f32(cell, n) * f, written = g * i, c = kept + written;
    f32v squashed = tanh_f32(c), y = squashed * o;
    store_f32(cell, c, n), store_f32(OUT(Y) + at, y, n);
    if (!saves) return;
    store_f32(OUT(SAVED + EARLIER_H) + at, load_f32(h, n), n);
    store_f32(OUT(SAVED + TO_I) + at, written - written * i, n);
    store_f32(OUT(SAVED + TO_O) + at, y - y * o, n);
    store_f32(OUT(SAVED + TO_F) + at, kept - kept * f, n);
    store_f32(OUT(SAVED + TO_G) + at, i - written * g, n);
    store_f32(OUT(SAVED + TO_CELL) + at, o - y * squashed, n);
    store_f32(OUT(SAVED + TO_EARLIER_CELL) + at, f, n);
}

/* Past its length a row's results and factors are zero, and its last states stay. */
static void forward(const Sweep *p, const Call *call, const float *packed, float *gates, Range rows) {
    const size_t width = p->width, states = p->batch * width, bytes = width * sizeof(float);
    const int64_t *lengths = call->in[LENGTHS];
    for (size_t row = rows.start; row < rows.end; row++) {
        memset(OUT(LAST_H) + row * width, 0, bytes), memset(OUT(LAST_C) + row * width, 0, bytes);
        if (lengths[row]) memcpy(OUT(LAST_C) + row * width, IN(INITIAL_C) + row * width, bytes);
    }
    for (int t = 0; t < p->steps; t++) {
        const float *h = t ? OUT(Y) + (t - 1) * states : IN(INITIAL_H);
        multiply(p, packed, rows, h, IN(INPUT_GATES) + t * states * GATES, gates);
        for (size_t row = rows.start; row < rows.end; row++) {
            const size_t own = row * width, at = t * states + own;
            if (t >= lengths[row]) {
                memset(OUT(Y) + at, 0, bytes);
                for (int i = 0; p->saves && i <= TO_EARLIER_CELL; i++) memset(OUT(SAVED + i) + at, 0, bytes);
                continue;
            }
            const float *z = gates + own * GATES;
            float *cell = OUT(LAST_C) + own;
            size_t j = 0;
            for (; j + LANES <= width; j += LANES)
                forward_units(call, z + j, width, h + own + j, cell + j, at + j, p->saves, LANES);
            if (j < width)
                forward_units(call, z + j, width, h + own + j, cell + j, at + j, p->saves, width - j);
            if (t == lengths[row] - 1) memcpy(OUT(LAST_H) + own, OUT(Y) + at, bytes);
        }
    }
}

/* `n` units of one row, from `unit` on. */
INLINE void backward_units(const Call *call, size_t width, size_t own, size_t at, size_t unit, int n) {
#define FACTOR(which) load_f32(IN(FACTORS + which - TO_I) + at + unit, n)
    float *cell = OUT(G_INITIAL_C) + own + unit;
    f32v dh = load_f32(OUT(G_INITIAL_H) + own + unit, n) + load_f32(IN(G_Y) + at + unit, n);
    f32v dc = load_f32(cell, n) + dh * FACTOR(TO_CELL);
    f32v gates[GATES] = {dc * FACTOR(TO_I), dh * FACTOR(TO_O), dc * FACTOR(TO_F), dc * FACTOR(TO_G)};
    store_f32(cell, dc * FACTOR(TO_EARLIER_CELL), n);
    UNROLLED for (int i = 0; i < GATES; i++) {
        float *bias = OUT(G_BIAS) + own * GATES + i * width + unit;
        store_f32(OUT(G_GATES) + at * GATES + i * width + unit, gates[i], n);
        store_f32(bias, load_f32(bias, n) + gates[i], n);
    }
}

/* The gradients of the initial states carry those of each step. That of the bias is summed for each row. */
static void backward(const Sweep *p, const Call *call, const float *packed, Range rows) {
    const size_t width = p->width, states = p->batch * width, bytes = width * sizeof(float);
    const size_t first = rows.start * width, all = (rows.end - rows.start) * bytes;
    const int64_t *lengths = call->in[LENGTHS];
    memset(OUT(G_INITIAL_C) + first, 0, all), memset(OUT(G_BIAS) + first * GATES, 0, all * GATES);
    for (int t = p->steps - 1; t >= 0; t--) {
        for (size_t row = rows.start; row < rows.end; row++) {
            const size_t own = row * width, at = t * states + own;
            if (t >= lengths[row]) {
                memset(OUT(G_GATES) + at * GATES, 0, bytes * GATES);
                continue;
            }
            if (t == lengths[row] - 1) {
                memcpy(OUT(G_INITIAL_H) + own, IN(G_LAST_H) + own, bytes);
                memcpy(OUT(G_INITIAL_C) + own, IN(G_LAST_C) + own, bytes);
            }
            size_t j = 0;
            for (; j + LANES <= width; j += LANES) backward_units(call, width, own, at, j, LANES);
            if (j < width) backward_units(call, width, own, at, j, width - j);
        }
        multiply(p, packed, rows, OUT(G_GATES) + t * states * GATES, NULL, OUT(G_INITIAL_H));
    }
}

const char *run(const Call *call) {
    const Sweep *p = call->in[0];
    const size_t depth = depth_of(p), columns = columns_of(p);
    float *packed = call->scratch, *gates = packed + depth * round_up(columns, PANEL);
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (int j = 0; j < columns; j += PANEL) {
            Scattered panel = {IN(R), IN(R) + depth * columns, TABLE(p, inner), TABLE(p, outer) + j,
                               depth, least(PANEL, columns - j)};
            pack(packed + j * depth, PANEL, 0, panel);
        }
        const Range rows = part_of(p->batch, 1, omp_get_thread_num(), omp_get_num_threads());
        if (rows.start < rows.end)
            p->is_backward ? backward(p, call, packed, rows) : forward(p, call, packed, gates, rows);
    }
    return NULL;
}
