"""Getting messages, tensors and frame marks from one process to another without waiting."""
