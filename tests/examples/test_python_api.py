import numpy as np

from examples import detector, distillation, gan


def test_the_detector_finds_and_names_the_digits():
    last = detector.main()
    assert last["val_iou"] > 0.75
    assert last["val_accuracy"] > 0.85


def test_the_student_learns_without_labels(tmp_path):
    assert distillation.main(tmp_path) > 0.85


def test_the_generated_digits_vary_as_real_ones_do():
    real, fake = gan.main()
    assert np.abs(fake.mean(0) - real.mean(0)).mean() < 0.05
    assert np.corrcoef(np.cov(fake.T).ravel(), np.cov(real.T).ravel())[0, 1] > 0.8
