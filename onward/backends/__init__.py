"""Where a graph runs. Each backend has its lowerings, its kernels and what loads them. Internal."""

from onward.backends.backend import Backend, Inconclusive
from onward.backends.choice import BackendChoice, find_device
from onward.backends.portable import PORTABLE, STANDARD
