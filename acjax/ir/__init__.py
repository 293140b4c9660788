"""The intermediate representation: what the engine and the limit know about an algorithm."""
