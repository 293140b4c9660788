"""The limit ODE and its noise, derived from an algorithm's updates."""
