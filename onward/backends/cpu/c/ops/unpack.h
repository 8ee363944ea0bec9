/* Writes all elements of a quantised matrix. The inputs are their count, the codes and the scales. */
#include "quantized.h"

const char *run(const Call *call) {
    const int count = *(const int32_t *)call->in[0];
    const Quantized from = quantized_input(call, 1, 2);
    float *to = call->out[0];
#pragma omp parallel for schedule(static)
    for (int offset = 0; offset < count; offset += LANES) store(to + offset, dequantize(from, offset));
    return NULL;
}
