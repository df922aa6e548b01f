"""A prompt as the model is fed it: tokens, embeddings and media."""
