import colorsys

import cv2
import numpy as np
import torch

from dusknet.ops.augment import PATCH, add_noise, blur, mask_boxes, render_reference


def test_recolouring_follows_the_definition_of_hsv():
    source = np.random.default_rng(0).integers(256, size=(1, 300, 3), dtype=np.uint8)
    source[0, :4] = (0, 0, 0), (90, 90, 90), (200, 200, 10), (10, 200, 200)
    patch = (1, 1), (0, 0), (0, 0, 300, 1), (0, 0, 0), -0.3, 1.4, 1.2, 1, (0, 0)
    render_reference([source], np.array([patch], PATCH), out := np.zeros_like(source))
    want = [
        colorsys.hsv_to_rgb((hue - 0.3) % 1, min(1.4 * saturation, 1), min(1.2 * value, 255))
        for hue, saturation, value in (colorsys.rgb_to_hsv(*rgb) for rgb in source[0].tolist())
    ]
    np.testing.assert_allclose(out[0], want, atol=0.55)


def test_each_image_gets_its_own_blur(device):
    images, sizes = torch.rand(3, 3, 20, 24), [1, 11, 17]
    blurred = blur(images.to(device), torch.tensor(sizes, device=device), 17).cpu()
    for image, got, size in zip(images, blurred, sizes, strict=True):
        want = cv2.GaussianBlur(image.permute(1, 2, 0).numpy(), (size, size), 0)
        np.testing.assert_allclose(got.permute(1, 2, 0), want, atol=2e-3)


def test_the_box_mask_covers_the_pixels_inside_the_boxes():
    truth = torch.tensor([[[0.25, 0.5, 0.5, 0.5, 0], [0, 0, 0, 0, 0]]])
    want = torch.zeros(1, 1, 4, 8, dtype=torch.bool)
    want[..., 1:3, :4] = True
    assert torch.equal(mask_boxes(truth, 4, 8), want)


def test_noise_has_each_images_deviation():
    noisy = add_noise(torch.full((2, 3, 64, 64), 0.5), torch.tensor([0, 0.1]))
    torch.testing.assert_close(noisy.std((1, 2, 3)), torch.tensor([0, 0.1]), atol=3e-3, rtol=0)
