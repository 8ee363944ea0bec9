"""Gradient rules, one module for each family of ops. Importing a module registers its rules.

In every rule, `g` is the cotangent of the output and `y` is the output.
"""

from onward._modules import import_all

import_all(__name__)
