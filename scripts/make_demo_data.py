"""Rebuild the demo's slice of Fashion-MNIST: make_demo_data.py FOLDER_THAT_HOLDS_FashionMNIST"""

import sys

import numpy as np
from torchvision.datasets import FashionMNIST

from kdcache.inputs.image.sources.datasets import DEMO_FILE

arrays = {"classes": np.array(FashionMNIST.classes)}
for split, count in (("train", 4500), ("test", 2000)):
    dataset = FashionMNIST(sys.argv[1], train=split == "train")
    arrays[f"{split}_images"] = dataset.data[:count].numpy()
    arrays[f"{split}_labels"] = dataset.targets[:count].numpy().astype(np.uint8)
np.savez_compressed(DEMO_FILE, **arrays)
