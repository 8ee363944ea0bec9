/* Packs a block of a quantised matrix for tile.h, so that the whole matrix never exists in floats. */
#pragma once
#include "matmul/packing.h"
#include "quantized.h"

/* As `pack`. The codes run along the rows of `part` if `by_rows`, and else along its columns.
   Its offsets count from the element `first`. */
static __attribute__((noinline)) void pack_quantized(float *to, Quantized from, int first, Scattered part,
                                                     int by_rows) {
    for (int j = 0; j < part.width; j += LANES) {
        float *target = to + (size_t)(j / PANEL) * PANEL * part.height + j % PANEL;
        for (int i = 0; by_rows && i < part.height; i++)
            store(target + i * PANEL, dequantize(from, first + part.rows[i] + part.columns[j]));
        for (int i = 0; !by_rows && i < part.height; i += LANES) {
            f32v square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++)
                square[k] = dequantize(from, first + part.rows[i] + part.columns[imin(j + k, part.width - 1)]);
            transpose_square(square);
            UNROLLED for (int k = 0; k < LANES; k++)
                if (i + k < part.height) store(target + (i + k) * PANEL, square[k]);
        }
    }
}
