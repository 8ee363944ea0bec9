/* c = alpha * a @ b + beta * addend, for batches of matrices whose elements are found through tables.

   The inputs are the arguments, a, b and the addend. products/contraction.py plans the work. Every sum is
   taken in an order that the plan fixes, whichever thread takes it. */
#include "tile.h"
#include "packing.h"

typedef struct {
    int32_t batches, height, width, depth;
    int32_t threads, row_parts, column_parts, depth_parts; /* how one product is cut into tasks */
    int32_t block_width, block_depth;                      /* of the block of b that stays in the cache */
    int32_t packs_a;                                       /* if its rows are slow to read where they lie */
    int32_t packed_row;                                    /* their distance once they are packed */
    int32_t staged; /* if the sums go to the scratch memory first, and from there to c */
    int32_t a_size, b_size;
    float alpha, beta;
    Layout a, b, c, addend;
    Table staged_rows, packed_rows, counting; /* multiples of a row of each, and of one */
} Product;

enum { BLOCK_HEIGHT = 48 }; /* a multiple of ROWS and of LANES */
enum { SMALL_BLOCK = 1 << 15 }; /* floats; two such blocks of b fit into the cache */

/* All rows of a task, and as much of b as stays in the cache. */
typedef struct {
    int task, batch, depth_part;
    Range rows, all_columns, all_depth; /* of the task */
    Range columns, depth;
} Block;

static size_t packed_b(const Product *p) { return round_up(p->block_width * p->block_depth, 16); }
static size_t per_thread(const Product *p) { return packed_b(p) + BLOCK_HEIGHT * p->packed_row; }
static size_t staged_row(const Product *p) { return round_up(p->width, LANES); }

static float *stage_of(const Product *p, const Call *call, int batch, int part) {
    size_t matrix = (size_t)batch * p->depth_parts + part;
    return (float *)call->scratch + p->threads * per_thread(p) + matrix * p->height * staged_row(p);
}

static Range from(int start, int most, Range all) { return (Range){start, least(start + most, all.end)}; }

static Block first_block(const Product *p, int task) {
    const int matrix = task / p->column_parts / p->row_parts;
    Block b = {task, matrix / p->depth_parts, matrix % p->depth_parts};
    b.rows = part_of(p->height, 2, task / p->column_parts % p->row_parts, p->row_parts);
    b.all_columns = part_of(p->width, LANES, task % p->column_parts, p->column_parts);
    b.all_depth = part_of(p->depth, LANES, b.depth_part, p->depth_parts);
    b.columns = from(b.all_columns.start, p->block_width, b.all_columns);
    b.depth = from(b.all_depth.start, p->block_depth, b.all_depth);
    return b;
}

static Block next_block(const Product *p, Block b) {
    const int sums_go_on = b.depth.end < b.all_depth.end;
    if (!sums_go_on && b.columns.end == b.all_columns.end) return first_block(p, b.task + 1);
    b.depth = from(sums_go_on ? b.depth.end : b.all_depth.start, p->block_depth, b.all_depth);
    if (!sums_go_on) b.columns = from(b.columns.end, p->block_width, b.all_columns);
    return b;
}

/* Up to BLOCK_HEIGHT rows from `row` on. */
static Scattered part_of_a(const Product *p, const Call *call, const Block *b, int row) {
    const float *a = call->in[1];
    return (Scattered){MATRIX(a, p, a, b->batch), a + p->a_size,
                       TABLE(p, a.rows) + row, TABLE(p, a.columns) + b->depth.start,
                       least(BLOCK_HEIGHT, b->rows.end - row), b->depth.end - b->depth.start};
}

static Scattered part_of_b(const Product *p, const Call *call, const Block *b) {
    const float *data = call->in[2];
    return (Scattered){MATRIX(data, p, b, b->batch), data + p->b_size,
                       TABLE(p, b.rows) + b->depth.start, TABLE(p, b.columns) + b->columns.start,
                       b->depth.end - b->depth.start, b->columns.end - b->columns.start};
}

/* The block's first rows of the result, and of what is added to them. */
static Strip first_strip(const Product *p, const Call *call, const Block *b) {
    Strip s = {.depth = b->depth.end - b->depth.start, .alpha = p->alpha};
    s.addend = s.c = p->staged ? stage_of(p, call, b->batch, b->depth_part)
                               : MATRIX((float *)call->out[0], p, c, b->batch);
    s.addend_rows = s.c_rows = (p->staged ? TABLE(p, staged_rows) : TABLE(p, c.rows)) + b->rows.start;
    if (b->depth.start > b->all_depth.start) {
        s.beta = 1;
    } else if (p->beta && !p->staged) {
        s.beta = p->beta;
        s.addend = MATRIX((const float *)call->in[3], p, addend, b->batch);
        s.addend_rows = TABLE(p, addend.rows) + b->rows.start;
    }
    return s;
}

/* What is needed next, of `b` or else of `next` if there is one, arrives bit by bit meanwhile. */
static void multiply_block(const Product *p, const Call *call, const Block *b, const Block *next,
                           float *packed) {
    const Range columns = b->columns, rows = b->rows;
    const int panels = round_up(columns.end - columns.start, PANEL) / PANEL;
    Strip s = first_strip(p, call, b);
    pack(packed, PANEL, PANEL * s.depth, part_of_b(p, call, b));
    Upcoming next_b = {0};
    if (next && packed_b(p) <= SMALL_BLOCK)
        next_b = upcoming(part_of_b(p, call, next), panels * ((rows.end - rows.start) / ROWS));
    for (int row = rows.start; row < rows.end; row += BLOCK_HEIGHT) {
        const Scattered a = part_of_a(p, call, b, row);
        const int is_last = row + BLOCK_HEIGHT >= rows.end, count = panels * (a.height / ROWS);
        Upcoming next_a = {0};
        if (!is_last) next_a = upcoming(part_of_a(p, call, b, row + BLOCK_HEIGHT), count);
        if (is_last && next) next_a = upcoming(part_of_a(p, call, next, next->rows.start), count);
        s.a = a.data, s.a_rows = a.rows, s.inner = a.columns;
        if (p->packs_a) {
            pack(packed + packed_b(p), p->packed_row, PANEL, a);
            s.a = packed + packed_b(p), s.a_rows = TABLE(p, packed_rows), s.inner = TABLE(p, counting);
        }
        if (row == rows.start) s.in_runs = in_vectors(s.inner, s.depth);
        for (int left = a.height, height; left > 0; left -= height) {
            height = tile_height(left);
            const float *panel = packed;
            for (int column = columns.start; column < columns.end; column += PANEL) {
                prefetch_some(&next_a), prefetch_some(&next_b);
                multiply_panel(&s, panel, height, column, least(PANEL, columns.end - column));
                panel += PANEL * s.depth;
            }
            s.a_rows += height, s.addend_rows += height, s.c_rows += height;
        }
    }
}

static void run_tasks(const Product *p, const Call *call, Range tasks, float *packed) {
    for (Block block = first_block(p, tasks.start); block.task < tasks.end;) {
        const Block next = next_block(p, block);
        multiply_block(p, call, &block, next.task < tasks.end ? &next : NULL, packed);
        block = next;
    }
}

/* Adds up the staged parts of up to LANES rows, and writes them to their places in c. */
static void deliver(const Product *p, const Call *call, int batch, int row) {
    const int height = least(LANES, p->height - row), width = p->width;
    const size_t stride = staged_row(p);
    float *sums = stage_of(p, call, batch, 0) + row * stride, *c = call->out[0];
    for (int part = 1; part < p->depth_parts; part++) {
        const float *more = stage_of(p, call, batch, part) + row * stride;
        for (size_t i = 0; i < height * stride; i += LANES)
            store(sums + i, load(sums + i) + load(more + i));
    }
    const int32_t *columns = TABLE(p, addend.columns);
    const float beta = p->beta;
    for (int i = 0; beta && i < height; i++) {
        const float *addend = ROW((const float *)call->in[3], p, addend, batch, row + i);
        for (int j = 0; j < width; j++) sums[i * stride + j] += beta * addend[columns[j]];
    }
    columns = TABLE(p, c.columns);
    int done = 0;
    if (height == LANES && are_adjacent(TABLE(p, c.rows) + row, LANES))
        for (float *first = ROW(c, p, c, batch, row); done + LANES <= width; done += LANES) {
            f32v square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(sums + i * stride + done);
            transpose_square(square);
            UNROLLED for (int j = 0; j < LANES; j++) store(first + columns[done + j], square[j]);
        }
    for (int i = 0; i < height; i++) {
        float *to = ROW(c, p, c, batch, row + i);
        for (int j = done; j < width; j++) to[columns[j]] = sums[i * stride + j];
    }
}

const char *run(const Call *call) {
    const Product *p = call->in[0];
    const int tasks = p->batches * p->depth_parts * p->row_parts * p->column_parts;
    const int bands = round_up(p->height, LANES) / LANES;
#pragma omp parallel num_threads(call->threads) if (p->threads > 1)
    {
        const int thread = omp_get_thread_num(), team = least(omp_get_num_threads(), p->threads);
        float *packed = (float *)call->scratch + thread * per_thread(p);
        if (thread < team) run_tasks(p, call, part_of(tasks, 1, thread, team), packed);
        if (p->staged) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
            for (int band = 0; band < p->batches * bands; band++)
                deliver(p, call, band / bands, band % bands * LANES);
        }
    }
    return NULL;
}
