"""Bayesian training: the evidence framework (MacKay 1992) and Hamiltonian Monte Carlo (Neal 1996)."""
