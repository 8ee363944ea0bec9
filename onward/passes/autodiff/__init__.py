"""Reverse-mode autodiff: one engine, and rules by op family."""

from onward.passes.autodiff import rules
from onward.passes.autodiff.engine import active_nodes, decompose, gradients
from onward.passes.autodiff.registry import is_differentiable
