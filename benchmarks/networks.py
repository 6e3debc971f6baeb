"""The networks whose training steps are timed. The 3D ones have the layers of the built-in workloads."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES_3D = 3


class DepthwiseBlock(nn.Module):
    """MedNeXt's block, with batch normalisation: group normalisation would drop channels-last."""

    def __init__(self, channels: int, out_channels: int, resample: str | None = None) -> None:
        super().__init__()
        self.resample = resample
        depthwise = nn.ConvTranspose3d if resample == "up" else nn.Conv3d
        self.body = nn.Sequential(
            depthwise(channels, channels, 5, stride=2 if resample else 1, padding=2, groups=channels),
            nn.BatchNorm3d(channels),
            nn.Conv3d(channels, 2 * channels, 1),
            nn.GELU(),
            nn.Conv3d(2 * channels, out_channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.resample is None:
            return x + self.body(x)
        return F.pad(self.body(x), (1, 0) * 3) if self.resample == "up" else self.body(x)


class DepthwiseNet(nn.Module):
    """An encoder and decoder of depthwise 5x5x5 blocks."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv3d(1, widths[0], 1)
        self.encoders = nn.ModuleList(self._stage(width) for width in widths)
        self.downs = nn.ModuleList(DepthwiseBlock(narrow, wide, "down") for narrow, wide in steps)
        self.ups = nn.ModuleList(DepthwiseBlock(wide, narrow, "up") for narrow, wide in reversed(steps))
        self.decoders = nn.ModuleList(self._stage(narrow) for narrow, _ in reversed(steps))
        self.head = nn.ConvTranspose3d(widths[0], CLASSES_3D, 1)

    @staticmethod
    def _stage(width: int) -> nn.Module:
        return nn.Sequential(DepthwiseBlock(width, width), DepthwiseBlock(width, width))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.encoders[0](self.stem(x))]
        for down, encoder in zip(self.downs, self.encoders[1:], strict=True):
            skips.append(encoder(down(skips[-1])))
        x = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(up(x) + skips.pop())
        return self.head(x)


class UNet(nn.Module):
    """A plain 3D U-Net: strided convolutions down, and transposed ones up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320)) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.encoders = nn.ModuleList(
            [self._stage(1, widths[0]), *(self._stage(narrow, wide, stride=2) for narrow, wide in steps)]
        )
        self.ups = nn.ModuleList(
            nn.ConvTranspose3d(wide, narrow, 2, stride=2, bias=False) for narrow, wide in reversed(steps)
        )
        self.decoders = nn.ModuleList(self._stage(2 * narrow, narrow) for narrow, _ in reversed(steps))
        self.head = nn.Conv3d(widths[0], CLASSES_3D, 1)

    @staticmethod
    def _stage(channels: int, width: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            nn.Conv3d(channels, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm3d(width),
            nn.ReLU(inplace=True),
            nn.Conv3d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm3d(width),
            nn.ReLU(inplace=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders:
            x = encoder(x)
            skips.append(x)
        skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), skips.pop()], dim=1))
        return self.head(x)


def _torchvision(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return build


class Network(NamedTuple):
    workload: str  # the built-in workload with the same layers
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    build_tiny: Callable[[], nn.Module]  # for trying the scripts on a CPU
    tiny_shape: tuple[int, ...]


NETWORKS = {
    name: Network(name, _torchvision(name), (128, 3, 224, 224), _torchvision(name), (2, 3, 32, 32))
    for name in ("convnext_tiny", "resnet50", "mobilenet_v2")
} | {
    "depthwise_3d": Network(
        "mednext_3d", DepthwiseNet, (2, 1, 64, 64, 64), lambda: DepthwiseNet((4, 8)), (2, 1, 8, 8, 8)
    ),
    "unet_3d": Network("nnunet_3d", UNet, (2, 1, 128, 128, 128), lambda: UNet((4, 8)), (2, 1, 8, 8, 8)),
}
