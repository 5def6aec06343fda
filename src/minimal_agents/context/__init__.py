"""What the model sees this turn, projected from state."""
