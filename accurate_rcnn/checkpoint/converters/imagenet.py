"""The weights of a bottom-up network alone, such as an ImageNet classifier's."""

from .base import ZOO_AUTHOR, Conversion, WeightsFile
from .resnet import convert_resnet_names, get_zoo_preprocessing, infer_resnet_config, is_caffe2


def convert_imagenet_weights(file: WeightsFile) -> Conversion | None:
    """Convert any file that has no module `backbone`. The names stay, for `load_pretrained`."""
    if any("backbone" in name.split(".") for name in file.weights):
        return None
    resnet = convert_resnet_names(file.weights)
    config = infer_resnet_config(resnet)
    if is_caffe2(file.weights) or file.author == ZOO_AUTHOR:
        config |= get_zoo_preprocessing(resnet)
    return Conversion(file.weights, config, class_names=None, is_detector=False)
