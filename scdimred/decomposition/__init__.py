"""Principal components, from the covariance matrix or by block Krylov iteration."""
