CPU_LIBRARY = "vllm/_C_AVX2.abi3.so"
