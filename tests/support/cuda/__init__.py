"""CUDA without a GPU: a shim that runs kernels on the host, a stand-in driver, and a test provider."""
