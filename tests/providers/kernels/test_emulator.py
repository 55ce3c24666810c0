"""The emulator must catch what a GPU would, and the interpreter must agree with PyTorch."""

import numpy as np
import pytest

from tests.emulator import KernelFault, emulate
from tests.interpreter import run_gather, view
from tests.providers.kernels import gathers
from tuner.graphs.stages import Ref
from tuner.providers.kernels import KernelSource


def run(body):
    code = f'extern __shared__ int shared[];\nextern "C" __global__ void kernel(int* data) {{ {body} }}'
    buffers = [np.arange(64, dtype=np.int32).view(np.uint8)]
    emulate(KernelSource(code, "kernel", (2, 1, 1), (64, 1, 1), 256), buffers, [Ref(0)])
    return buffers[0].view(np.int32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("data[0] = data[threadIdx.x + 1];", "heap-buffer-overflow"),
        ("__syncthreads(); shared[threadIdx.x + 1] = 0;", "heap-buffer-overflow"),
        ("*(uint4*)(data + 2) = uint4{};", "misaligned"),
    ],
)
def test_a_bad_access_is_a_fault(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)


def test_threads_cooperate():
    data = run("""
        shared[threadIdx.x] = threadIdx.x;
        __syncthreads();
        int sum = shared[63 - threadIdx.x];
        for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
        if (threadIdx.x == 0) atomicAdd(data, sum);
    """)
    assert data[0] == 2 * sum(range(32, 64))


def test_the_interpreter_cuts_patches_as_pytorch_does():
    torch = pytest.importorskip("torch")
    stage = gathers.patches(2, 9, 11, 3, 3, 3, 2, 1)
    buffers = gathers.random_buffers(stage)
    image = view(buffers, stage.refs[0], stage.source)
    image[...] = np.arange(image.size).reshape(image.shape)

    run_gather(stage, buffers)

    columns = torch.nn.functional.unfold(torch.tensor(image).float().permute(0, 3, 1, 2), 3, 1, 1, 2)
    expected = columns.reshape(2, 3, 9, 5, 6).permute(0, 3, 4, 2, 1).reshape(2, 5, 6, 27)
    padded = torch.nn.functional.pad(expected, (0, 5))
    np.testing.assert_array_equal(view(buffers, stage.refs[1], stage.target), padded.numpy())
