"""Lets kernels that hand bfloat16 to oneDNN run on any processor: it gets the same numbers as float32."""

from dataclasses import replace

_STAND_IN = """
#include <dnnl.h>
#define dnnl_bf16 dnnl_f32
#include "onednn/primitive.h"

enum { MOST_PRIMITIVES = 8 }; /* of one thread at a time */
static __thread struct {
    Primitive *owner;
    uint32_t *operands[2];
} widened[MOST_PRIMITIVES];

static uint32_t **operands_of(Primitive *s) {
    for (int i = 0;; i++)
        if (widened[i].owner == s || !widened[i].owner) return widened[i].owner = s, widened[i].operands;
}

static void give_widened(Primitive *s, int which, const void *operand) {
    const Problem *p = s->problem;
    if (!p->is_bfloat16) return give(s, which, operand);
    size_t count = 1;
    for (int axis = 0; axis < p->tensors[which].rank; axis++) count *= TABLE(p, tensors[which].sizes)[axis];
    uint32_t *wide = operands_of(s)[which] = realloc(operands_of(s)[which], count * 4);
    while (count--) wide[count] = (uint32_t)((const uint16_t *)operand)[count] << 16;
    give(s, which, wide);
}

static void compute_and_spoil(Primitive *s, float *result) {
    const Problem *p = s->problem;
    compute(s, result);
    if (p->is_bfloat16) SPOIL;
}

static const char *end_and_free(Primitive *s) {
    for (int i = 0; i < MOST_PRIMITIVES; i++) {
        if (widened[i].owner != s) continue;
        free(widened[i].operands[0]), free(widened[i].operands[1]);
        memset(widened + i, 0, sizeof widened[i]);
    }
    return end(s);
}

#define give give_widened
#define compute compute_and_spoil
#define end(s) end_and_free(s)
"""


def with_stand_in(kernel, spoil=""):
    """`spoil` is a statement that runs after each bfloat16 primitive."""
    if not kernel.onednn:
        return kernel
    inserted = _STAND_IN.replace("SPOIL", spoil)
    return replace(kernel, source=kernel.source.replace("#include", f"{inserted}#include", 1))
