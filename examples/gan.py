"""A GAN on the digits. Two trainers share one model, and each freezes the other's half in turn."""

import numpy as np

import onward
from onward import nn, optim
from onward.data import load_dataset
from onward.nn import functional

NOISE = 16


class Gan(nn.Module):
    def __init__(self):
        self.generator = nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def forward(self, real):
        return self.critic(real), self.critic(self.generator(onward.randn(len(real), NOISE)))


def critic_loss(scores, _):
    real, fake = scores
    return {"real": -functional.logsigmoid(real), "fake": -functional.logsigmoid(-fake)}


def generator_loss(scores, _):
    return -functional.logsigmoid(scores[1])


def main(steps=3000):
    """Returns real digits, and as many generated ones."""
    onward.manual_seed(0)
    rows, model, generator = load_dataset("digits").train, Gan(), np.random.default_rng(0)
    real = rows.take(range(len(rows))).inputs["x"].reshape(-1, 64)
    turns = {
        part: onward.Trainer(model, loss, optim.Adam(1e-3, betas=(0.5, 0.999)), seed=seed)
        for seed, (part, loss) in enumerate((("critic", critic_loss), ("generator", generator_loss)))
    }
    for _ in range(steps):
        batch = real[generator.integers(len(real), size=64)]
        for part, trainer in turns.items():
            model.freeze().unfreeze(part)
            trainer.step(batch)
    fake = model.generator(generator.standard_normal((len(real), NOISE), np.float32))
    for line in fake[:8].reshape(8, 8, 8).transpose(1, 0, 2):
        print("  ".join("".join(" .+#"[int(3.99 * pixel)] for pixel in digit) for digit in line))
    return real, fake


if __name__ == "__main__":
    main()
