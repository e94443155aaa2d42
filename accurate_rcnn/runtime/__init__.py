"""How a model runs: its capabilities, precision, fused and int8 layers, and CUDA graphs."""
