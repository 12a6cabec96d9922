"""A pretended CUDA device: the CUDA branches run on CPU tensors, and fail where a GPU would.

It knows where each tensor is, and notes every wait, collective and kernel. Triton's kernels run in its
interpreter. It knows nothing of speed, of the choice among PyTorch's own kernels, or of NCCL's insides.
"""
