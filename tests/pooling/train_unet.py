"""Train a small 3D U-Net for a few steps, and print what came of it as JSON."""

import hashlib
import json

import torch
import torch.nn.functional as F
from torch import nn

import faltung
from faltung.pooling import launches

WIDTH = 8  # channels and classes alike, so that there are few kernels to compile


def block():
    return nn.Sequential(nn.Conv3d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(2, WIDTH), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.bottom, self.decoder = block(), block(), block()
        self.up = nn.ConvTranspose3d(WIDTH, WIDTH, 2, stride=2)

    def forward(self, x):
        skip = self.encoder(x)
        low = self.bottom(F.max_pool3d(skip, 3, 2, 1) + F.avg_pool3d(skip, 3, 2, 1))
        return self.decoder(self.up(low) + skip)


def dice_loss(logits, labels):
    predicted, truth = logits.softmax(1), F.one_hot(labels, WIDTH).movedim(-1, 1)
    axes = (0, 2, 3, 4)
    return 1 - ((2 * (predicted * truth).sum(axes) + 1) / ((predicted + truth).sum(axes) + 1)).mean()


def main():
    torch.use_deterministic_algorithms(True)
    faltung.enable()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = UNet().to(device), torch.randn(2, WIDTH, 16, 16, 16).to(device)
    labels, losses = x.argmax(1), []
    for _ in range(4):
        model.zero_grad()
        loss = dice_loss(model(x), labels)
        loss.backward()
        losses.append(loss.item())
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    outcome = {
        "losses": losses,
        "weights": hashlib.sha256(weights.tobytes()).hexdigest(),
        "pooling_kernels": launches.gradient.cache_info().currsize,
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    # PyTorch aborts if one of its autograd threads is still dropping tensors when the process ends.
    torch.autograd.set_multithreading_enabled(False)
    main()
