"""Nine networks from their owners' packages, unchanged, in the layouts and precisions that their users run.

They need `pip install -e ".[networks]"`. The weights are random.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Network:
    """One with a loss trains. One without infers, wholly in bfloat16."""

    model: nn.Module
    input_shape: tuple[int, ...]
    tiny_shape: tuple[int, ...]  # for trying the scripts on a CPU
    loss: Callable[[Tensor, Tensor], Tensor] | None = None  # of the output and the input
    forward: Callable[[Any, Tensor], Tensor] = lambda model, x: model(x)
    autocast: bool = True  # to bfloat16, in training
    channels_last: bool = False


def _label_loss() -> Callable[[Tensor, Tensor], Tensor]:
    """Cross entropy with random labels, which are drawn once."""
    labels: list[Tensor] = []

    def loss(scores: Tensor, _: Tensor) -> Tensor:
        if not labels:
            shape = (scores.shape[0], *scores.shape[2:])
            labels.append(torch.randint(scores.shape[1], shape, device=scores.device))
        return F.cross_entropy(scores, labels[0])

    return loss


def _decode(vae: Any, latents: Tensor) -> Tensor:
    return vae.decode(latents).sample


def sd_vae_decode() -> Network:
    import diffusers

    widths = (128, 256, 512, 512)
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2,
    )
    return Network(vae, (1, 4, 128, 128), (1, 4, 2, 2), forward=_decode)


def wan_vae_decode() -> Network:
    import diffusers

    return Network(diffusers.AutoencoderKLWan(), (1, 16, 4, 60, 104), (1, 16, 1, 2, 2), forward=_decode)


def ddpm_unet_train() -> Network:
    import diffusers

    widths = (128, 128, 256, 256, 512)
    unet = diffusers.UNet2DModel(
        down_block_types=("DownBlock2D",) * len(widths),
        up_block_types=("UpBlock2D",) * len(widths),
        block_out_channels=widths,
    )

    def denoise(model: Any, x: Tensor) -> Tensor:
        return model(x, x.new_full(x.shape[:1], 10, dtype=torch.int64)).sample

    return Network(unet, (16, 3, 128, 128), (1, 3, 16, 16), lambda y, x: F.mse_loss(y.float(), x), denoise)


def dynunet_train() -> Network:
    from monai.networks import nets

    unet = nets.DynUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=4,
        kernel_size=[3] * 6,
        strides=[1] + [2] * 5,
        upsample_kernel_size=[2] * 5,
    )
    return Network(unet, (2, 1, 128, 128, 128), (1, 1, 32, 32, 64), _label_loss())


def segresnet_train() -> Network:
    from monai.networks import nets

    model = nets.SegResNet(in_channels=4, out_channels=3, init_filters=32)
    return Network(model, (1, 4, 128, 128, 128), (1, 4, 8, 8, 8), _label_loss())


def _images(model: nn.Module, batch: int, **settings: Any) -> Network:
    return Network(model, (batch, 3, 224, 224), (2, 3, 64, 64), **settings)


def resnet50_train_default() -> Network:
    import torchvision

    return _images(torchvision.models.resnet50(), 128, loss=_label_loss(), autocast=False)


def resnet50_infer() -> Network:
    import torchvision

    return _images(torchvision.models.resnet50(), 128, channels_last=True)


def efficientnet_b0_train() -> Network:
    import timm

    return _images(timm.create_model("efficientnet_b0"), 256, loss=_label_loss(), channels_last=True)


def hifigan_infer() -> Network:
    import transformers

    config = transformers.SpeechT5HifiGanConfig(
        upsample_rates=(8, 8, 2, 2), upsample_kernel_sizes=(16, 16, 4, 4), initializer_range=0.02
    )
    return Network(transformers.SpeechT5HifiGan(config), (16, 512, 80), (1, 4, 80))


NETWORKS = {
    build.__name__: build
    for build in (
        sd_vae_decode,
        wan_vae_decode,
        ddpm_unet_train,
        dynunet_train,
        segresnet_train,
        resnet50_train_default,
        resnet50_infer,
        efficientnet_b0_train,
        hifigan_infer,
    )
}
