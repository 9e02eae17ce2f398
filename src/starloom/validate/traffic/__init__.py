"""RVS's modules for memory and links: babel, mem, pebb and pbqt."""
