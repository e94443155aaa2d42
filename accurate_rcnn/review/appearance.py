"""Embeddings of box crops from a pretrained ViT, which was never trained on the audited labels."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..modeling.backbone.timm_models import create_timm_model
from ..runtime.precision import resolve_dtype

_MODEL_NAME = "vit_small_patch14_dinov2.lvd142m"
_PATCH_SIZE, _GRID_SIDE = 14, 8
_CROP_SIDE = _PATCH_SIZE * _GRID_SIDE
_CROP_SCALE = 4 / 3  # the outermost patches then lie outside the box
_MIN_CROP_RADIUS = 2
_BATCH_SIZE = 32


class CropEncoder:
    def __init__(self, device: torch.device) -> None:
        model = create_timm_model(_MODEL_NAME, pretrained=True, img_size=_CROP_SIDE, num_classes=0)
        self.model, self.device = model.eval().to(device), device
        self.dtype = resolve_dtype("auto", device)
        settings = self.model.pretrained_cfg
        self.mean, self.std = (255 * torch.tensor(settings[x]).to(device) for x in ("mean", "std"))
        distances = (torch.arange(_GRID_SIDE) - (_GRID_SIDE - 1) / 2).abs()
        rings = torch.maximum(distances[:, None], distances).flatten().long().clamp(min=1) - 1
        self.ring_weights = F.normalize(F.one_hot(rings).T.float(), p=1).to(device)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Encode [N, 4] `boxes` of the uint8 RGB image `pixels`.

        Returns:
            fp16 [N, 4, C]: the class token, and the mean tokens of the box's centre, of its edge
            and of its surroundings.
        """
        image, results = Image.fromarray(pixels), [torch.empty(0, 4, self.model.embed_dim)]
        for start in range(0, len(boxes), _BATCH_SIZE):
            crops = np.stack([_crop(image, box) for box in boxes[start : start + _BATCH_SIZE]])
            inputs = (torch.from_numpy(crops).to(self.device) - self.mean) / self.std
            with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
                tokens = self.model.forward_features(inputs.permute(0, 3, 1, 2)).float()
            results.append(torch.cat([tokens[:, :1], self.ring_weights @ tokens[:, 1:]], 1).cpu())
        return torch.cat(results).half().numpy()


def _crop(image: Image.Image, box: np.ndarray) -> np.ndarray:
    """Stretch `box` with its surroundings to a square. Pixels beyond the image are black."""
    box = box.clip(0, np.tile(image.size, 2))
    centre = (box[:2] + box[2:]) / 2
    radii = np.maximum((box[2:] - box[:2]) * _CROP_SCALE / 2, _MIN_CROP_RADIUS)
    crop = image.crop(tuple(np.append(centre - radii, centre + radii).round().tolist()))
    return np.asarray(crop.resize((_CROP_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=2))
