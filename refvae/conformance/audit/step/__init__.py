"""A recorded step: its nodes, running a part of it again, and taking its loss apart into terms."""
