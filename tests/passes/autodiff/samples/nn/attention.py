import numpy as np
from torch import tensor
from torch.nn import functional as F

from onward.ir import constant
from onward.ir.ops.flash_attention import ATTENTION, attention
from tests.passes.autodiff.sample import Sample, cross

MASKS = {"none": None, "causal": np.tri(4, 5, 1, bool), "a blind query": np.tri(4, 5, -1, bool)}


def sample(batch, mask):
    allowed = MASKS[mask]

    def build(q, k, v):
        bias = None if allowed is None else constant(np.where(allowed, 0, -np.inf), np.float32)
        return attention(q, k, v, bias, 0.7, zero_nan_rows=mask == "a blind query")

    def reference(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, None if allowed is None else tensor(allowed), scale=0.7
        )

    inputs = [(*batch, 4, 3), (*batch, 5, 3), (*batch, 5, 2)]
    return Sample(ATTENTION, inputs, reference, {"mask": mask}, build=build)


SAMPLES = [sample(**case) for case in cross(batch=[(), (2, 3)], mask=MASKS)]
