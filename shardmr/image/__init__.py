"""Image ops for `Dataset.map`.

Each acts on the sample's image field, or on those that `field=` names, and also on a bare image. It takes encoded
bytes, an array, a tensor or a PIL image, and gives an HWC array. Bytes become RGB, by the cheapest correct decode. The
fields that `masks=` and `boxes=` name move with the image.

    shardmr.read("photos/").map(shardmr.image.Resize(256)).write("small/")
"""

from shardmr.image.simplifying import EightBits, FirstFrame
from shardmr.image.transforms import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize, Views

__all__ = [
    "CenterCrop",
    "EightBits",
    "FirstFrame",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "Views",
]
