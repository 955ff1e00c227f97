"""A script for PyTorch's Python: a tiny Hub repository, and images as each library cuts them."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image

folder = Path(sys.argv[1])
torch.manual_seed(0)
sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
config = transformers.ResNetConfig(**sizes, id2label={0: "zebra", 1: "ant, emmet", 2: "cat"})
network = transformers.ResNetForImageClassification(config).eval()
network.classifier[1].weight.data *= 30
network.save_pretrained(folder / "repository")
scaling = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.1, 0.3, 0.2]}
processor = transformers.ConvNextImageProcessor(size=24, crop_pct=0.75, resample=3, **scaling)
processor.save_pretrained(folder / "repository")

down, across = np.indices((300, 400))
waves = [np.sin(down / 20), np.sin(across / 30), np.cos((down + across) / 40)]
image = Image.fromarray(np.uint8(127 * (1 + np.stack(waves, axis=-1))))
for name in ("zebra", "ant"):
    (folder / "photos/val" / name).mkdir(parents=True)
    image.save(folder / "photos/val" / name / "0.png")
logits = network(**processor(images=[image] * 2, return_tensors="pt")).logits
weights = torchvision.models.EfficientNet_B3_Weights.DEFAULT
usual = timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict())
np.savez(
    folder / "expected.npz",
    loss=torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).item(),
    torchvision=weights.transforms()(image),
    timm=timm.data.create_transform(**usual)(image),
)
