"""Result types, statistics, storage and plots."""
