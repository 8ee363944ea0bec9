"""What only texts need: chat templates, and batches with little padding."""
