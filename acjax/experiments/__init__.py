"""What a user runs: sweeps, simulations, predictions and the rest."""
