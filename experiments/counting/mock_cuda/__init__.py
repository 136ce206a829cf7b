"""PyTorch's CUDA build on a machine with no GPU, over a stand-in for the CUDA runtime, cuBLAS, cuDNN and NCCL.

runtime.cc       the stand-in
environment.py   builds it, and starts a process under it
runtime.py       reads its counters, from within that process
nccl.py          holds the ranks' NCCL calls against each other
"""
