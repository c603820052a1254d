"""Files, images, remote storage, the decode cache and prefetching."""
