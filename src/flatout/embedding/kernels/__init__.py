"""The Triton kernels and their launches. They are imported only once a call needs them."""
