"""Where each built-in data set is published, and how it is found, downloaded and read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onward.data.builtin import imdb
from onward.data.builtin.archives import MissingFilesError
from onward.data.builtin.cifar import CifarReader
from onward.data.builtin.digits import DIGIT_NAMES, load_digits
from onward.data.builtin.download import PublishedFile, cache_folder, download
from onward.data.builtin.mnist import IdxReader
from onward.data.dataset import Dataset
from onward.data.request import Request
from onward.errors import DataError


@dataclass(frozen=True)
class Source:
    read: Callable[[Path, Request], Dataset]
    mirrors: tuple[str, ...]
    files: tuple[PublishedFile, ...]


def _idx_files(*sizes_and_checksums: tuple[int, str]) -> tuple[PublishedFile, ...]:
    names = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    pairs = zip(names, sizes_and_checksums, strict=True)
    return tuple(PublishedFile(f"{name}-ubyte.gz", size, sha256) for name, (size, sha256) in pairs)


def _cifar(reader: CifarReader, size: int, sha256: str) -> Source:
    archive = PublishedFile(reader.archive, size, sha256)
    return Source(reader, ("https://www.cs.toronto.edu/~kriz/",), (archive,))


_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

SOURCES = {
    "mnist": Source(
        IdxReader("mnist", DIGIT_NAMES, "MNIST"),
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        _idx_files(
            (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
            (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
            (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
            (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
        ),
    ),
    "fashion-mnist": Source(
        IdxReader("fashion-mnist", tuple(_CLOTHES.split(",")), "FashionMNIST"),
        ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
        _idx_files(
            (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
            (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
            (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
            (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
        ),
    ),
    "cifar10": _cifar(
        CifarReader(
            name="cifar10",
            archive="cifar-10-binary.tar.gz",
            root="cifar-10-batches-bin",
            train_files=tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
            test_file="test_batch.bin",
            names_file="batches.meta.txt",
            classes=10,
            label_bytes=1,
        ),
        170052171,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": _cifar(
        CifarReader(
            name="cifar100",
            archive="cifar-100-binary.tar.gz",
            root="cifar-100-binary",
            train_files=("train.bin",),
            test_file="test.bin",
            names_file="fine_label_names.txt",
            classes=100,
            label_bytes=2,
        ),
        168513733,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "imdb": Source(
        imdb.read_imdb,
        ("http://ai.stanford.edu/~amaas/data/sentiment/",),
        (
            PublishedFile(
                imdb.ARCHIVE, 84125825, "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
            ),
        ),
    ),
}
DATASETS = ("digits", *SOURCES)


def load_builtin(name: str, request: Request) -> Dataset:
    if name == "digits":
        return load_digits()
    source, data_dir = SOURCES[name], request.data_dir
    if data_dir is None:
        folder = cache_folder() / name
        try:
            return source.read(folder, request)
        except MissingFilesError:
            download(source.files, source.mirrors, folder)
    else:
        folder = Path(data_dir).expanduser()
        if not folder.exists():
            raise DataError(
                f"There is no folder {folder}. Correct --data-dir, or omit it to download {name}."
            )
        if (folder / name).is_dir():
            # One folder may hold several sets, as the cache does.
            with suppress(MissingFilesError):
                return source.read(folder / name, request)
    try:
        return source.read(folder, request)
    except MissingFilesError as error:
        names = ", ".join(file.name for file in source.files)
        way_out = "empty that folder" if data_dir is None else "omit --data-dir"
        raise DataError(
            f"{error} Put {names} from {source.mirrors[0]} there, or {way_out} to download {name}."
        ) from error
