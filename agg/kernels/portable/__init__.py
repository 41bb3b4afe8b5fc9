"""The Triton back end, for every GPU from sm_80 on and for the interpreter."""
