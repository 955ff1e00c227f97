"""The pins, GPU generations and platforms that several frameworks' recipes share."""

CUDA_11 = (
    "nvidia-cublas-cu11==11.11.3.6",
    "nvidia-cuda-nvrtc-cu11==11.8.89",
    "nvidia-cuda-runtime-cu11==11.8.89",
    "nvidia-cudnn-cu11==8.9.6.50",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.3.0.86",
)
# On one machine all frameworks get the cuDNN that PyTorch is pinned to. 9.10 is the last for Volta.
NEWER_CUDNN, OLDER_CUDNN = "9.28.1.4", "9.10.2.21"
CUDA_13 = (f"nvidia-cudnn-cu13=={NEWER_CUDNN}", "nvidia-cublas==13.4.3.11")
CUBLAS_12 = "nvidia-cublas-cu12==12.9.3.13"
CUDA_12 = (f"nvidia-cudnn-cu12=={OLDER_CUDNN}", CUBLAS_12)
MAXWELL, PASCAL, VOLTA, TURING = (5, 0), (6, 0), (7, 0), (7, 5)
AMPERE, HOPPER, BLACKWELL, BLACKWELL_RTX = (8, 0), (9, 0), (10, 0), (12, 0)
FROM_AMPERE = (AMPERE, HOPPER, BLACKWELL, BLACKWELL_RTX)
ONLY_X86_LINUX = ("linux x86_64",)
LINUX = (*ONLY_X86_LINUX, "linux aarch64")
APPLE_SILICON = ("darwin arm64",)
LINUX_AND_APPLE_SILICON = (*LINUX, *APPLE_SILICON)
KERAS = "keras==3.16.0"
ONNX = "onnx==1.24.0"
ML_DTYPES = "ml_dtypes==0.6.0"
"""onnx, TensorFlow and JAX import it. Release 0.7.0 takes about a second to import."""
