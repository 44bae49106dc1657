"""The part `balance`: how the likelihood and the KL are joined."""
