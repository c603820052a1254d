"""Pure JAX on arrays. Images are NHWC and kernels HWIO."""
