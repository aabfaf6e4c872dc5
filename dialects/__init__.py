"""The three dialects, and what they share: types, the index algebra and the scalar tables."""
