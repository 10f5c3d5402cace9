"""From tasks to tensors: episodes, augmentation, grid features, tokens and batches."""
