"""The parts of a state-space model: its noises, its first state, and what it infers."""
