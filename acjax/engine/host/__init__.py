"""Planning and driving the work, on the host."""
