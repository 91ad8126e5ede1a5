"""The policies that Cubuk et al. published in "AutoAugment" (2019), as torchvision has them."""

import enum

# Operations that follow each other: their names, probabilities and magnitudes from 0 to 9.
SubPolicy = tuple[tuple[str, float, int | None], ...]

_TABLES = {
    "imagenet": """
        Posterize:0.4:8 Rotate:0.6:9, Solarize:0.6:5 AutoContrast:0.6, Equalize:0.8 Equalize:0.6,
        Posterize:0.6:7 Posterize:0.6:6, Equalize:0.4 Solarize:0.2:4, Equalize:0.4 Rotate:0.8:8,
        Solarize:0.6:3 Equalize:0.6, Posterize:0.8:5 Equalize:1, Rotate:0.2:3 Solarize:0.6:8,
        Equalize:0.6 Posterize:0.4:6, Rotate:0.8:8 Color:0.4:0, Rotate:0.4:9 Equalize:0.6,
        Equalize:0 Equalize:0.8, Invert:0.6 Equalize:1, Color:0.6:4 Contrast:1:8,
        Rotate:0.8:8 Color:1:2, Color:0.8:8 Solarize:0.8:7, Sharpness:0.4:7 Invert:0.6,
        ShearX:0.6:5 Equalize:1, Color:0.4:0 Equalize:0.6, Equalize:0.4 Solarize:0.2:4,
        Solarize:0.6:5 AutoContrast:0.6, Invert:0.6 Equalize:1, Color:0.6:4 Contrast:1:8,
        Equalize:0.8 Equalize:0.6
    """,
    "cifar10": """
        Invert:0.1 Contrast:0.2:6, Rotate:0.7:2 TranslateX:0.3:9,
        Sharpness:0.8:1 Sharpness:0.9:3, ShearY:0.5:8 TranslateY:0.7:9,
        AutoContrast:0.5 Equalize:0.9, ShearY:0.2:7 Posterize:0.3:7,
        Color:0.4:3 Brightness:0.6:7, Sharpness:0.3:9 Brightness:0.7:9,
        Equalize:0.6 Equalize:0.5, Contrast:0.6:7 Sharpness:0.6:5, Color:0.7:7 TranslateX:0.5:8,
        Equalize:0.3 AutoContrast:0.4, TranslateY:0.4:3 Sharpness:0.2:6,
        Brightness:0.9:6 Color:0.2:8, Solarize:0.5:2 Invert:0, Equalize:0.2 AutoContrast:0.6,
        Equalize:0.2 Equalize:0.6, Color:0.9:9 Equalize:0.6, AutoContrast:0.8 Solarize:0.2:8,
        Brightness:0.1:3 Color:0.7:0, Solarize:0.4:5 AutoContrast:0.9,
        TranslateY:0.9:9 TranslateY:0.7:9, AutoContrast:0.9 Solarize:0.8:3,
        Equalize:0.8 Invert:0.1, TranslateY:0.7:9 AutoContrast:0.9
    """,
    "svhn": """
        ShearX:0.9:4 Invert:0.2, ShearY:0.9:8 Invert:0.7, Equalize:0.6 Solarize:0.6:6,
        Invert:0.9 Equalize:0.6, Equalize:0.6 Rotate:0.9:3, ShearX:0.9:4 AutoContrast:0.8,
        ShearY:0.9:8 Invert:0.4, ShearY:0.9:5 Solarize:0.2:6, Invert:0.9 AutoContrast:0.8,
        Equalize:0.6 Rotate:0.9:3, ShearX:0.9:4 Solarize:0.3:3, ShearY:0.8:8 Invert:0.7,
        Equalize:0.9 TranslateY:0.6:6, Invert:0.9 Equalize:0.6, Contrast:0.3:3 Rotate:0.8:4,
        Invert:0.8 TranslateY:0:2, ShearY:0.7:6 Solarize:0.4:8, Invert:0.6 Rotate:0.8:4,
        ShearY:0.3:7 TranslateX:0.9:3, ShearX:0.1:6 Invert:0.6, Solarize:0.7:2 TranslateY:0.6:7,
        ShearY:0.8:4 Invert:0.8, ShearX:0.7:9 TranslateY:0.8:3, ShearY:0.8:5 AutoContrast:0.7,
        ShearX:0.7:2 Invert:0.1
    """,
}


class AutoAugmentPolicy(enum.Enum):
    """The dataset on which a policy was learnt. Their names and torchvision's also work."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


def sub_policies(policy: AutoAugmentPolicy) -> list[SubPolicy]:
    return [tuple(map(_operation, entry.split())) for entry in _TABLES[policy.value].split(",")]


def _operation(text: str) -> tuple[str, float, int | None]:
    name, probability, *magnitude = text.split(":")
    return name, float(probability), int(magnitude[0]) if magnitude else None
