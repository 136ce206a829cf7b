"""The model as data: parameters, RoPE tables, arithmetic and Hugging Face names."""
