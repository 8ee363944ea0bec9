"""Quantised files beside their float twins, trained with default flags and scored by stock onnxruntime."""

import shutil
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import onward
from benchmarks import pretrained
from benchmarks.tasks import Result, _references
from onward.data import batches, load_dataset
from onward.training.preparation.card import card_of
from onward.training.preparation.stored import prepared_for


def static_resnet(folder, twin, photos):
    """Per channel, and with 7 bits for weights, as ONNX Runtime advises for processors without VNNI."""
    name = onnxruntime.InferenceSession(twin).get_inputs()[0].name
    images = _references.read_images(sorted(photos.glob("train/*/*"))[::4])
    images = _references.functional.interpolate(images, 64, mode="bilinear")
    feeds = iter([{name: batch.numpy()} for batch in images.split(16)])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        twin, folder / "model.onnx", Calibration(), per_channel=True, reduce_range=True
    )


def dynamic_minilm(folder):
    pretrained.minilm(folder)
    shutil.copyfile(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), folder / "model.onnx"
    )


def accuracy(bench, model, data, classes):
    (train,), (test,) = data.glob("train*"), data.glob("test*")
    run = bench.train(model, train, "--classes", classes)
    trained, session = onward.load(run), onnxruntime.InferenceSession(run / "model.onnx")
    rows = prepared_for(trained, load_dataset(test, like=card_of(trained).info).train)
    right = [session.run(None, batch.inputs)[0].argmax(1) == batch.target for batch in batches(rows, 20)]
    shutil.rmtree(run)
    return float(np.concatenate(right).mean())


def compare(bench):
    photos = bench.made("photos", partial(pretrained.photos, data_dir=bench.data_dir, classes=5, each=64))
    reviews = bench.made("reviews", partial(pretrained.reviews, data_dir=bench.data_dir, count=400))
    resnet, minilm = bench.made("resnet", pretrained.resnet), bench.made("minilm", pretrained.minilm)
    static = bench.made("resnet-int8", partial(static_resnet, twin=resnet / "model.onnx", photos=photos))
    cases = ((static, resnet, photos, 5), (bench.made("minilm-int8", dynamic_minilm), minilm, reviews, 2))
    for *models, data, classes in cases:
        scores = (bench.kept(model.name, partial(accuracy, bench, model, data, classes)) for model in models)
        yield Result(models[0].name, "accuracy", *scores)
