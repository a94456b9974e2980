"""`bundle`: a folder that serves a patched model in Triton or DeepStream."""
