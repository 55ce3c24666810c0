"""Convolve and multiply CuPy arrays. The first call tunes a problem, and the cache keeps the winner."""

import cupy
import numpy as np

import tuner

random = np.random.default_rng(0)


def array(*shape: int) -> cupy.ndarray:
    return cupy.asarray(random.uniform(-1, 1, shape).astype(np.float16))


# Shapes are N, C, H, W whatever the layout; these strides make them channels-last.
x, w = array(8, 28, 28, 64).transpose(0, 3, 1, 2), array(128, 3, 3, 64).transpose(0, 3, 1, 2)
y = tuner.conv(x, w, bias=array(128), padding=1, activation="relu")
print("conv:", y.shape)

a, b = array(256, 512), array(512, 128)
c = tuner.matmul(a, b)
tuner.matmul(a, b, out=c)  # cached now, and it allocates nothing
np.testing.assert_allclose(c.get(), a.get().astype(np.float32) @ b.get().astype(np.float32), atol=0.1)
print("matmul:", c.shape)
