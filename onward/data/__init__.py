"""Data sets, file readers, order and sharding, and augmentation."""

from onward.data.builtin.catalog import DATASETS
from onward.data.dataset import DataInfo, Dataset
from onward.data.load import load_dataset
from onward.data.order import batches, count_batches
from onward.data.samples import Batch, Samples
from onward.data.text import read_texts
from onward.data.vocabulary import Vocabulary

__all__ = [
    "DATASETS",
    "Batch",
    "DataInfo",
    "Dataset",
    "Samples",
    "Vocabulary",
    "batches",
    "count_batches",
    "load_dataset",
    "read_texts",
]
