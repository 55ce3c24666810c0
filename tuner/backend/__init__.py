"""The only code that imports cudnn, and the calls into the CUDA driver."""
