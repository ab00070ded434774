"""What the user says about a model's inputs: shapes, samples and fixed values."""
