import pytest
import torch
import torch.nn.functional as F

from dusknet.ops.convolve import Geometry, convolve


@pytest.mark.parametrize("channels", [3, 7, 12])
@pytest.mark.parametrize("stride", [(2, 2), (1, 3)])
def test_gradients_of_a_strided_1x1_convolution_over_few_channels(channels, stride):
    x = torch.randn(2, channels, 26, 9).contiguous(memory_format=torch.channels_last)
    given = x.requires_grad_(), torch.randn(16, channels, 1, 1, requires_grad=True)
    ours = convolve(*given, None, Geometry(stride, 0))
    exact = F.conv2d(*(each.double() for each in given), stride=stride)
    got, want = (torch.autograd.grad(y.square().mean(), given) for y in (ours, exact))
    torch.testing.assert_close(got, want)
