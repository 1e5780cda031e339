"""With this folder on PYTHONPATH, every process of a test gets the CUDA double."""

import fake_cuda

fake_cuda.install()
