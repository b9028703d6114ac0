import pytest
import torch
from support.launches import launching
from support.recordings import error

from dusknet.ops.batch_norm import batch_norm


def run_batch_norm(x, dy, activation, training=True):
    """Return the output, the three gradients and the two running statistics."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    ramp = torch.linspace(-1, 1.5, x.shape[1], dtype=dtype, device=x.device)
    x, scale, bias = (t.clone().requires_grad_() for t in (x, ramp + 0.1, ramp.flip(0)))
    running = ramp.clone(), ramp.exp()
    y = batch_norm(x, scale, bias, running, activation, training)
    return y, *torch.autograd.grad(y, (x, scale, bias), dy), *running


def check(x, dy, activation, tolerance):
    from dusknet.kernels.triton import batch_norm as kernels

    with launching(kernels._normalize, kernels._input_gradient):
        got = run_batch_norm(x, dy, activation)
    want = run_batch_norm(x.double().cpu(), dy.double().cpu(), activation)
    assert got[0].dtype == got[1].dtype == x.dtype
    assert all(error(a, b) <= tolerance for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize(
    "activation", ["linear", "leaky", "relu", "logistic", "swish", "mish", "elu"]
)
def test_activations(triton_device, activation):
    x, dy = torch.randn(2, 3, 5, 7, 9, device=triton_device)
    check(3 * x, dy, activation, 1e-5)


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (1, 33, 5, 3), (3, 70, 9, 7), (5, 16, 1, 1)])
def test_awkward_shapes(triton_device, shape):
    x, dy = torch.randn(2, *shape, device=triton_device)
    check(x / 100, dy, "leaky", 1e-4)


def test_more_tiles_than_summing_programs(triton_device, monkeypatch):
    monkeypatch.setattr("dusknet.kernels.triton.batch_norm.MAX_PARTIAL_SUMS", 2)
    check(*torch.randn(2, 2, 64, 13, 13, device=triton_device), "swish", 1e-5)


def test_half_precision_with_a_gradient_sliced_from_a_route(triton_device):
    x = torch.randn(2, 16, 6, 5, device=triton_device).half()
    concat = torch.randn(2, 6, 5, 40, device=triton_device).half().permute(0, 3, 1, 2)
    check(x, concat[:, 3:19], "mish", 2e-3)


def test_a_mean_far_from_zero_does_not_cancel_the_variance(triton_device):
    x, dy = torch.randn(2, 4, 3, 20, 20, device=triton_device)
    check(x + 1000, dy, "linear", 2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_a_real_layers_size(dtype, tolerance):
    check(*torch.randn(2, 8, 128, 52, 52, device="cuda", dtype=dtype), "mish", tolerance)


def test_an_overflow_leaves_the_running_statistics_alone(any_path):
    x = torch.randn(2, 2, 3, 3, device=any_path)
    x[0, 0, 0, 0] = torch.inf
    *_, mean, variance = run_batch_norm(x, torch.ones_like(x), "leaky")
    assert mean[0] == -1 and mean[1] != 1.5 and variance.isfinite().all()


def test_one_value_per_channel_gives_the_bias(any_path):
    x = torch.randn(1, 2, 1, 1, device=any_path)
    y, dx, _, dbias, *running = run_batch_norm(x, torch.ones_like(x), "linear")
    assert y.flatten().tolist() == pytest.approx([1.5, -1], abs=1e-4)
    assert dbias.tolist() == [1, 1] and not dx.any() and torch.stack(running).isfinite().all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_apple_gpu_gets_a_contiguous_input_of_the_parameters_type(
    monkeypatch, training, size, dtype
):
    x, dy = torch.randn(2, 4, size, size, 3, dtype=dtype).permute(0, 1, 4, 2, 3)
    real_batch_norm, inputs = torch.nn.functional.batch_norm, []

    def spy(x, *rest, **options):
        inputs.append((x.dtype, x.stride()))
        return real_batch_norm(x, *rest, **options)

    want = run_batch_norm(x.double(), dy.double(), "leaky", training)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.nn.functional, "batch_norm", spy)
    got = run_batch_norm(x, dy, "leaky", training)
    assert inputs == [(torch.float32, (3 * size**2, size**2, size, 1))] and got[0].dtype == dtype
    assert all(error(a, b) <= 2e-3 for a, b in zip(got, want, strict=True))
