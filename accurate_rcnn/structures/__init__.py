"""The padded tensors and limits that the model's stages exchange."""
