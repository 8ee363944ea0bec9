"""A small student learns from the soft answers of a frozen ONNX teacher, on rows that have no labels."""

from pathlib import Path

import onward
from onward import nn, optim
from onward.data import load_dataset
from onward.nn import functional

TEMPERATURE = 3


class Lesson(nn.Module):
    def __init__(self, student, teacher):
        self.student, self.teacher = student, teacher.freeze()

    def forward(self, x):
        return self.student(x), self.teacher(x)


def loss(output, _):
    student, teacher = (logits / TEMPERATURE for logits in output)
    return TEMPERATURE**2 * functional.kl_div(
        student.log_softmax(1), teacher.softmax(1), reduction="batchmean"
    )


def main(folder=Path("runs/distillation")):
    onward.manual_seed(0)
    data = load_dataset("digits")
    teacher = onward.models.build("cnn", data.info)  # any .onnx classifier will do
    onward.Trainer(teacher, "cross_entropy", optim.Adam(0.003)).fit(data, 5, 32, verbose=False)
    onward.export(teacher, folder / "teacher.onnx")

    student = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    unlabelled = data.train.take(range(len(data.train))).inputs["x"]
    lesson = Lesson(student, onward.load(folder / "teacher.onnx"))
    onward.Trainer(lesson, loss, optim.Adam(0.01)).fit(unlabelled, 20, 32)
    onward.export(student, folder / "student.onnx", example=unlabelled[:2])
    accuracy = onward.Trainer(student, "cross_entropy", optim.SGD()).evaluate(data).accuracy
    print(f"The student's held-out accuracy is {accuracy:.1%}.")
    return accuracy


if __name__ == "__main__":
    main()
